"""Helpers that the checks share for making their findings."""

from collections.abc import Iterable

from tpuchat.doctor.findings import Finding
from tpuchat.errors import Failure


def error_of(subject: str, failure: Failure) -> Finding:
    return Finding("error", subject, failure.problem.cause, failure.problem.fix or "Save or copy the model again.")


def collect(subject: str, findings: Iterable[Finding], if_none: str = "") -> list[Finding]:
    """Run a check, with any Failure as its last finding. `if_none` is the message if it finds nothing wrong."""
    found: list[Finding] = []
    try:
        for finding in findings:
            found.append(finding)
    except Failure as failure:
        found.append(error_of(subject, failure))
    return found or ([Finding("ok", subject, if_none)] if if_none else [])
