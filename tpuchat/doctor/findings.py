"""What `tpuchat doctor` finds about a host, and `tpuchat check` about a checkpoint."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "error"]
_WORST_FIRST = ("error", "warning", "ok")


class Finding(Struct, frozen=True):
    level: Level
    subject: str
    message: str
    fix: str = ""  # Empty when all is well. From the doctor, it is a command to paste.


class Report(Struct, frozen=True):
    device: str | None  # What `--device auto` would take. None when it would fail.
    chips: int | None  # Those that the engine may use. None when torch cannot be imported.
    findings: list[Finding]


class CheckReport(Struct, frozen=True):
    model: str
    findings: list[Finding]


MARKS = {"ok": "✓", "warning": "!", "error": "✗"}


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.level))


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)
