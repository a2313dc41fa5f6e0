"""The screen that shows the result of `/compare`."""

from typing import TYPE_CHECKING, cast

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Footer, Static

from tpuchat.session.compare import Comparison, Side, first_difference
from tpuchat.tui.paint import plain
from tpuchat.tui.screens.overlay import Overlay
from tpuchat.tui.widgets.compare_side import SideBySide
from tpuchat.tui.widgets.status import StatusLine
from tpuchat.tui.widgets.tabs import CHAT, TabStrip

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp


class CompareScreen(Overlay[Side]):
    """Shows two replies side by side, and returns the side that the user chooses to continue from."""

    ANSWER_FIRST = "First choose the reply and the settings to go on with: 1 keeps the left, and 2 the right."
    DEFAULT_CLASSES = "page"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (20, "-medium"), (36, "-tall")]
    DEFAULT_CSS = """
    CompareScreen {
        &.-short, &.-medium { Chart, StatsBox { display: none; } }
        &.-short CandidateList { display: none; }
    }
    """
    BINDINGS = [
        Binding("1,escape", "keep(0)", "Keep the left", key_display="1"),
        Binding("2", "keep(1)", "Keep the right"),
        Binding("up", "scroll_both('up')", "Scroll", key_display="↑↓"),
        Binding("down", "scroll_both('down')", show=False),
        Binding("pageup", "scroll_both('page_up')", show=False),
        Binding("pagedown", "scroll_both('page_down')", show=False),
        Binding("home", "scroll_both('home')", show=False),
        Binding("end", "scroll_both('end')", show=False),
    ]

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self._sides = (comparison.first, comparison.second)
        self._heading, self._replies = Static(id="heading"), SideBySide()

    def compose(self) -> ComposeResult:
        yield from (TabStrip(CHAT), self._heading, self._replies)
        yield Footer(show_command_palette=False, compact=True)
        yield StatusLine(cast("ChatApp", self.app).session)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self._show_heading())
        self._replies.show([side.label for side in self._sides], *(side.reply for side in self._sides))

    def on_resize(self) -> None:
        self._show_heading()

    def action_keep(self, number: int) -> None:
        self.dismiss(self._sides[number])

    def action_scroll_both(self, where: str) -> None:
        self._replies.scroll_both(where)

    def _show_heading(self) -> None:
        index = first_difference(*(side.reply for side in self._sides))
        verdict = "The replies are the same" if index is None else f"First difference: token {index + 1:,}"
        self._heading.update(self._replies.with_legend(plain("Compare  ") + plain(verdict, "not bold $text")))
