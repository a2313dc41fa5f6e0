"""The results of the doctor's checks."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["ok", "warning", "error"]
    subject: str
    message: str
    fix: str = ""  # A command to paste. Empty when all is well.


class Report(Struct, frozen=True):
    device: str | None  # What `--device auto` would take. None when it would fail.
    chips: int | None  # Those that the engine may use. None when torch cannot be imported.
    findings: list[Finding]


MARKS = {"ok": "✓", "warning": "!", "error": "✗"}
