"""The list of findings that the Doctor screen and the Check tab show."""

from typing import TYPE_CHECKING, cast

from textual.binding import Binding
from textual.content import Content
from textual.widgets import OptionList

from tpuchat.doctor.findings import MARKS, Finding
from tpuchat.tui.paint import plain, stack

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

_STYLES = {"ok": "bold $text-success", "warning": "bold $text-warning", "error": "bold $text-error"}


class FindingList(OptionList):
    """Shows each finding with its fix under it."""

    BINDINGS = [Binding("c", "copy", "Copy the fix"), Binding("r", "screen.examine", "Check again")]
    DEFAULT_CLASSES = "wrapping"

    def __init__(self, fix_mark: str) -> None:
        """`fix_mark` stands before each fix."""
        super().__init__()
        self._fix_mark = fix_mark
        self._findings: list[Finding] = []

    def show(self, findings: list[Finding]) -> None:
        self._findings = findings
        self.set_options(map(self._row, findings))
        self.highlighted = 0

    def action_copy(self) -> None:
        if self._findings and (fix := self._findings[self.highlighted or 0].fix):
            cast("ChatApp", self.app).copy(fix)

    def _row(self, finding: Finding) -> Content:
        title = plain(f"{MARKS[finding.level]} {finding.subject}  ", _STYLES[finding.level])
        fix = [plain(f"  {self._fix_mark} {finding.fix}", "$text-secondary")] if finding.fix else []
        return stack([title + plain(finding.message), *fix])
