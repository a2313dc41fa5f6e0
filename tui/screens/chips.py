"""The Chips screen (F2)."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll

from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.panel import Panel


class ChipsScreen(Page):
    """Shows the side panel full screen, for a terminal that is too narrow to have it beside the chat."""

    HEADING = "Chips and compiles"
    BINDINGS = [Binding("f2", "dismiss", show=False), Binding("l,f9", "app.command('log')", "Log")]

    def body(self) -> ComposeResult:
        panel = Panel(self.session)
        self.set_interval(0.3, panel.redraw)
        yield VerticalScroll(panel)
