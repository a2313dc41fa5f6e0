"""The Chips screen (F2)."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll

from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.panel import WidePanel


class ChipsScreen(Page):
    HEADING = "Chips"

    def body(self) -> ComposeResult:
        yield VerticalScroll(WidePanel(self.session))
