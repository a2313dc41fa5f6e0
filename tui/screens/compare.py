"""The screen that shows the result of `/compare`."""

from typing import TYPE_CHECKING, cast

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import Footer, Static

from tpuchat.session.compare import Comparison, Side
from tpuchat.tui.paint import heading, plain, spread
from tpuchat.tui.probability import BANDS
from tpuchat.tui.screens.overlay import Overlay
from tpuchat.tui.widgets.compare_side import SideView
from tpuchat.tui.widgets.status import StatusLine
from tpuchat.tui.widgets.tabs import CHAT, TabStrip

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

_TITLE_MARGIN = 6  # The cells of a box's top edge that its title cannot use.


class CompareScreen(Overlay[Side]):
    """Shows two replies side by side, and returns the side that the user chooses to continue from."""

    ANSWER_FIRST = "First choose the reply and the settings to go on with: 1 keeps the left, and 2 the right."
    DEFAULT_CLASSES = "page"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (20, "-medium"), (36, "-tall")]
    DEFAULT_CSS = """
    CompareScreen {
        .labels { height: auto; max-height: 30%; }
        .labels Static { width: 1fr; padding: 0 2; }
        Chart, StatsBox { display: none; }
        &.-tall Chart, &.-tall StatsBox { display: block; }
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
        self._comparison = comparison
        self._views = (SideView(comparison, is_first=True), SideView(comparison, is_first=False))
        self._heading = Static(id="heading")
        self._labels = Horizontal(*(Static(heading(view.side.label)) for view in self._views), classes="labels")

    def compose(self) -> ComposeResult:
        yield from (TabStrip(CHAT), self._heading, self._labels, Horizontal(*self._views))
        yield Footer(show_command_palette=False, compact=True)
        yield StatusLine(cast("ChatApp", self.app).session)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self._show_heading())

    def on_resize(self) -> None:
        # A label that is too long for the edge of its box moves above it, where it can wrap.
        longest = max(plain(view.side.label).cell_length for view in self._views)
        self._labels.display = is_too_long = longest > self.size.width // 2 - _TITLE_MARGIN
        for view in self._views:
            view.flow.border_title = plain("" if is_too_long else view.side.label)
        self._show_heading()
        self.call_after_refresh(self._space_alike)

    def action_keep(self, number: int) -> None:
        self.dismiss(self._views[number].side)

    def action_scroll_both(self, where: str) -> None:
        for view in self._views:
            getattr(view.flow, f"scroll_{where}")(animate=False)

    def _show_heading(self) -> None:
        index, width = self._comparison.first_difference, self.size.width - 2
        verdict = "The replies are the same" if index is None else f"First difference: token {index + 1:,}"
        line = plain("Compare  ") + plain(verdict, "not bold $text")
        legend = self._views[0].flow.legend(BANDS).stylize_before("not bold")
        is_shaded = any(view.side.reply.logprobs for view in self._views)
        has_room = line.cell_length + legend.cell_length < width
        self._heading.update(spread(line, legend, width) if is_shaded and has_room else line)

    def _space_alike(self) -> None:
        """Space out the lines of both replies or of neither, so that they are level."""
        flows = [view.flow for view in self._views]
        both_fit = all(flow.spaced_height <= flow.size.height for flow in flows)
        for flow in flows:
            flow.may_space_lines = both_fit
            flow.redraw()
