"""The list of findings that the Doctor screen and the Check tab show."""

from typing import TYPE_CHECKING, cast

from textual.binding import Binding
from textual.content import Content
from textual.widgets import OptionList

from tpuchat.doctor.findings import MARKS, Finding
from tpuchat.tui.paint import plain, stack
from tpuchat.tui.wrapping import wrapped

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

_NARROWEST = 20
_FIX_STYLE = "$text-secondary"
_STYLES = {"ok": "bold $text-success", "warning": "bold $text-warning", "error": "bold $text-error"}


class FindingList(OptionList):
    """Shows each finding with its fix under it."""

    BINDINGS = [Binding("c", "copy", "Copy the fix"), Binding("r", "screen.examine", "Check again")]

    def __init__(self, fix_mark: str) -> None:
        """`fix_mark` stands before each fix."""
        super().__init__()
        self._fix_mark = fix_mark
        self._findings: list[Finding] = []

    def show(self, findings: list[Finding]) -> None:
        self._findings = findings
        self._draw(0)

    def on_resize(self) -> None:
        self._draw(self.highlighted or 0)

    def action_copy(self) -> None:
        if self._findings and (fix := self._findings[self.highlighted or 0].fix):
            cast("ChatApp", self.app).copy(fix)

    def _draw(self, cursor: int) -> None:
        width = self.content_size.width - self.styles.scrollbar_size_vertical
        self.set_options(self._row(finding, width) for finding in self._findings)
        self.highlighted = cursor

    def _row(self, finding: Finding, width: int) -> Content:
        style = _STYLES[finding.level]
        text = plain(f"{finding.subject}  ", style) + plain(finding.message)
        lines = _hanging(plain(f"{MARKS[finding.level]} ", style), text, width)
        if finding.fix:
            lines += _hanging(plain(f"  {self._fix_mark} ", _FIX_STYLE), plain(finding.fix, _FIX_STYLE), width)
        return stack(lines)


def _hanging(mark: Content, text: Content, width: int) -> list[Content]:
    """Wrap text to the right of its mark, so that the marks stand out in a column of their own."""
    first, *rest = wrapped(text, max(width - mark.cell_length, _NARROWEST))
    return [mark + first, *(line.pad_left(mark.cell_length) for line in rest)]
