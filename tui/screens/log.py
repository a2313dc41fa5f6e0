"""The screen that follows the engine's log (F9)."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from tpuchat import logs, paths
from tpuchat.tui.paint import plain
from tpuchat.tui.screens.page import Page

_LINES = 400


class LogScreen(Page):
    HEADING = "Log"
    _shown: list[str] | None = None

    def body(self) -> ComposeResult:
        yield VerticalScroll(Static(id="log"))

    def on_mount(self) -> None:
        self.set_heading_detail(f"The engine's log, in {paths.log_file()}")
        self.query_one(VerticalScroll).anchor()
        self._read()
        self.set_interval(1, self._read)

    def _read(self) -> None:
        if (lines := logs.tail(paths.log_file(), _LINES)) != self._shown:
            self._shown = lines
            self.query_one("#log", Static).update(plain("\n".join(lines) or "Nothing has been logged."))
