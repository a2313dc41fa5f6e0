"""The Help screen (F1), which lists the keys and commands."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content

from tpuchat.tui.commands import TABLE
from tpuchat.tui.paint import plain, section, side_by_side, spaced
from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.wrapping import wrapped

_COMMANDS_WIDTH, _NARROWEST_KEYS, _GAP = 76, 50, 3
_KEYS = {
    "In the prompt": [
        ("Enter", "Send"),
        ("Ctrl+J", "Start a new line"),
        ("Esc", "Stop the reply, or dismiss errors"),
        ("PageUp, End", "Scroll back; follow the reply again"),
        ("Up, Down", "Recall earlier prompts"),
        ("Tab", "Complete a command, or select messages"),
        ("Ctrl+A E K U W", "Edit as in readline; Ctrl+Z undoes"),
        ("Ctrl+D", "Quit, from an empty prompt"),
    ],
    "When a message is selected": [
        ("Up, Down", "Move between messages and code blocks"),
        ("Left, Right", "Step between branches"),
        ("c, s", "Copy; save to a file"),
        ("e, r, g", "Edit; regenerate; continue the reply"),
        ("t", "Show its tokens"),
        ("Space", "Fold or unfold"),
    ],
    "On every screen": [
        ("F1 to F9", "Open a screen, or close it again"),
        ("Esc", "Go back to the chat"),
        ("Ctrl+P", "Find a command by what it does"),
    ],
    "With the mouse": [
        ("Click", "Open a tab, select a message or a token, step between branches, or unfold"),
        ("Drag", "Select text and copy it"),
    ],
}


class HelpScreen(Page):
    HEADING = "Help"

    def body(self) -> ComposeResult:
        yield VerticalScroll(_Help())


class _Help(Lines):
    def lay_out(self, width: int) -> list[Content]:
        keys_width = width - _COMMANDS_WIDTH - _GAP
        if keys_width < _NARROWEST_KEYS:
            return spaced(_keys(width), _commands(width))
        return side_by_side([(_keys(keys_width), keys_width), (_commands(_COMMANDS_WIDTH), _COMMANDS_WIDTH)], _GAP)


def _keys(width: int) -> list[Content]:
    return spaced(
        *(_table(title, [(f"{key:<16}", does) for key, does in rows], width) for title, rows in _KEYS.items())
    )


def _commands(width: int) -> list[Content]:
    return _table("Commands", [(f"{one.usage:<20}{one.key_label:<8}", one.description) for one in TABLE], width)


def _table(title: str, rows: list[tuple[str, str]], width: int) -> list[Content]:
    lines = [section(title, "", width)]
    for label, description in rows:
        first, *rest = wrapped(plain(description), max(width - len(label), 12))
        lines += [plain(label, "bold") + first, *(line.pad_left(len(label)) for line in rest)]
    return lines
