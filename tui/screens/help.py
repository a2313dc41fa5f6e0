"""The Help screen (F1), which lists the keys and commands."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from tpuchat.tui.commands import TABLE
from tpuchat.tui.paint import MUTED, heading, key_values, plain, stack
from tpuchat.tui.screens.page import Page

_KEYS = [
    ("Enter, Ctrl+J", "Send; start a new line"),
    ("Esc, Ctrl+C", "Stop the reply"),
    ("PageUp, End", "Scroll back; follow the reply again"),
    ("Up, Down", "Recall earlier prompts"),
    ("Tab", "Complete a command, or select messages"),
    ("Ctrl+P", "Find a command"),
    ("Ctrl+A E K U W", "Edit as in readline; Ctrl+Z undoes"),
    ("Ctrl+D", "Quit, from an empty prompt"),
]
_SELECTING = [
    ("Up, Down", "Move between messages and code blocks"),
    ("Left, Right", "Step between branches"),
    ("c, s", "Copy; save to a file"),
    ("e, r, g", "Edit; regenerate; continue a reply that was cut short"),
    ("t, Space", "Show its tokens; fold or unfold"),
]


class HelpScreen(Page):
    HEADING = "Help"

    def body(self) -> ComposeResult:
        commands = [
            plain(f"{command.usage:<20}", "bold") + plain(f"{command.key_label:<8}", MUTED) + plain(command.description)
            for command in TABLE
        ]
        sections: list[Content | str] = [
            heading("Keys"),
            *key_values(_KEYS),
            "",
            heading("Commands"),
            *commands,
            "",
            heading("When a message is selected (Tab)"),
            *key_values(_SELECTING),
        ]
        yield VerticalScroll(Static(stack(sections)))
