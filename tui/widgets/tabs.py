"""The strip at the top of every screen, which names the screens and their keys."""

from textual.content import Content

from tpuchat.tui import commands
from tpuchat.tui.paint import MUTED, clickable, plain
from tpuchat.tui.widgets.lines import Lines

CHAT = "chat"
_KEYS = {command.page: command.key_label for command in commands.TABLE if command.page}
_ORDER = (CHAT, "chips", "models", "inspect", "tokens", "sharding", "settings", "doctor", "log", "history", "help")


class TabStrip(Lines):
    """Marks the current screen. A click on another one opens it."""

    ALLOW_SELECT = False

    def __init__(self, current: str) -> None:
        super().__init__()
        self._current = current

    def lay_out(self, width: int) -> list[Content]:
        """Tabs that do not fit are left out from the right, so that the others keep their places."""
        tabs = {name: self._tab(name) for name in (*_ORDER, self._current)}  # Not every screen has a tab.
        for name in reversed(_ORDER):
            if name != self._current and sum(tab.cell_length for tab in tabs.values()) > width:
                del tabs[name]
        return [Content.assemble(*tabs.values())]

    def _tab(self, name: str) -> Content:
        key = f" {_KEYS[name]}" if name in _KEYS else ""
        if name == self._current:
            return plain(f"{key} {name.title()} ", "bold reverse $text-primary")
        return clickable(plain(key, MUTED) + plain(f" {name.title()} "), f"app.show_page({name!r})")
