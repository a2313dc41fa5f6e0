"""Reads the log that transformers' Trainer keeps in each checkpoint, for signs that training diverged."""

import math
from collections.abc import Iterator
from itertools import takewhile

from tpuchat.catalog.source import Source
from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check.reporting import collect
from tpuchat.errors import Failure

FILE = "trainer_state.json"
_FIGURES = ("loss", "grad_norm", "eval_loss")


def check(source: Source) -> list[Finding]:
    if not source.has(FILE):
        return []
    return collect("training", _faults(source), "The trainer's log does not end in NaN or infinity.")


def _faults(source: Source) -> Iterator[Finding]:
    try:
        history = source.table(FILE).get("log_history")
    except Failure as failure:  # Only resuming needs this file.
        yield Finding("warning", "training", failure.problem.cause, failure.problem.fix)
        return
    entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    for figure in _FIGURES:
        # With float16, a gradient overflows now and then and its step is skipped, so only the end of the log counts.
        logged = [(entry.get("step"), entry[figure]) for entry in entries if isinstance(entry.get(figure), int | float)]
        if diverged := list(takewhile(lambda one: not math.isfinite(one[1]), reversed(logged))):
            step, value = diverged[-1]
            message = f"The trainer has logged a {figure} of {value} since step {step}."
            yield Finding("warning", "training", message, f"Go back to a checkpoint from before step {step}.")
            return
