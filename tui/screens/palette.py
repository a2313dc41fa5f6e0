"""The command palette (Ctrl+P), which finds a command or a setting by what it does."""

import re
from typing import NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Input

from tpuchat.config.fields import FIELDS
from tpuchat.tui import commands
from tpuchat.tui.paint import MUTED, plain, spread
from tpuchat.tui.screens.dialogs import Dialog
from tpuchat.tui.widgets.picker import LIST_BINDINGS, FilterBox, Picker

_WIDTH = 72  # Of every dialog.
_FRAME_WIDTH = 7  # The border, the padding and the scrollbar.
_FILLER = frozenset({"a", "an", "can", "do", "how", "i", "is", "it", "me", "my", "of", "the", "this", "to", "want"})


class Entry(NamedTuple):
    line: str  # What to run. If it ends in a space, it needs more and is put in the prompt.
    description: str
    key: str
    keywords: str


def search(typed: str) -> list[Entry]:
    """Return the entries that match the most of the typed words, with those that match by name first."""
    entries = [
        Entry(f"/{one.name}{' ' if one.needs_argument else ''}", one.description, one.key_label, one.keywords)
        for one in commands.TABLE
        if one.name != "palette"
    ]
    if not (wanted := [word for word in _words(typed) if word not in _FILLER] or _words(typed)):
        return entries
    entries += [Entry(f"/set {field.name} ", field.description, "", "change") for field in FIELDS.values()]

    def score(entry: Entry) -> tuple[int, int]:
        return _matches(wanted, " ".join(entry)), _matches(wanted, entry.line) + _matches(wanted, entry.keywords)

    most = max(score(entry)[0] for entry in entries)
    return sorted((entry for entry in entries if score(entry)[0] == most > 0), key=score, reverse=True)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _matches(wanted: list[str], text: str) -> int:
    """Count the wanted words that begin a word of the text. A plural finds the singular too."""
    words = _words(text)
    return sum(any(word.startswith(one) or f"{word}s" == one for word in words) for one in wanted)


class Palette(Dialog[str]):
    """The result is the chosen command line."""

    DEFAULT_CSS = """
    Palette { align: center top; }
    Palette .dialog { margin-top: 2; }
    """
    BINDINGS = [*LIST_BINDINGS, Binding("enter", "run")]

    def __init__(self) -> None:
        super().__init__()
        self._box = FilterBox(placeholder="What do you want to do?", compact=True)
        self._options = Picker()
        self._entries: list[Entry] = []
        self._searched: str | None = None

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title, frame.border_subtitle = "Commands", "Enter runs · Esc closes"
            yield from (self._box, self._options)

    def on_mount(self) -> None:
        self._search()

    def on_input_changed(self, _: Input.Changed) -> None:
        self._search()

    def on_option_list_option_selected(self) -> None:
        self.action_run()

    async def action_move_in_list(self, action: str) -> None:
        await self._options.run_action(action)

    def action_run(self) -> None:
        self._search()  # Enter can arrive before the Changed event for the last letters typed.
        if self._entries:
            self.dismiss(self._entries[self._options.highlighted or 0].line)

    def _search(self) -> None:
        if self._box.value != self._searched:
            self._searched, self._entries = self._box.value, search(self._box.value)
            self._options.set_options([*map(self._row, self._entries)] or [plain("Nothing matches.", MUTED)])
            self._options.highlighted = 0 if self._entries else None

    def _row(self, entry: Entry) -> Content:
        how = plain(f"{entry.key}  " if entry.key else "", MUTED) + plain(entry.line.strip(), "$text-primary")
        return spread(plain(entry.description), how, min(self.app.size.width, _WIDTH) - _FRAME_WIDTH)
