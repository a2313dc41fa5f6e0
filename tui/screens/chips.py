"""The Chips screen (F2)."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll

from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.panel import Panel


class ChipsScreen(Page):
    """Shows the side panel full screen, for a terminal that is too narrow to have it beside the chat."""

    HEADING = "Chips"

    def body(self) -> ComposeResult:
        panel = Panel(self.session)
        self.set_interval(0.3, panel.redraw)
        yield VerticalScroll(panel)
