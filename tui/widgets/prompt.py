"""The text box in which the user types messages and commands."""

import asyncio
import re
from collections.abc import Callable

from textual import events
from textual.binding import Binding
from textual.widgets import TextArea

from tpuchat.errors import BadInput
from tpuchat.text import plural, unix_newlines, visible

_LONG_PASTE = (8, 1000)  # The limits, in lines and characters, above which text is folded into a label.
_TOO_LONG_TO_EDIT = (400, 40_000)


class Prompt(TextArea):
    """An editor with recall of earlier prompts. A long paste is folded into a label, and sent in full."""

    BINDINGS = [
        Binding("up", "recall(-1)"),
        Binding("down", "recall(1)"),
        Binding("ctrl+d", "delete_or_quit"),
        Binding("ctrl+b", "cursor_left"),
        Binding("alt+b", "cursor_word_left"),
        Binding("alt+f", "cursor_word_right"),
        Binding("alt+d", "delete_word_right"),
    ]

    def __init__(self, history: list[str], on_submit: Callable[[], None]) -> None:
        """`on_submit` is called directly, not through a message, so that it sees no key typed after Enter."""
        super().__init__(placeholder="Ask anything, or type / for commands", highlight_cursor_line=False)
        self.cursor_blink = False  # Each blink would be a repaint over SSH.
        self._history = history
        self._on_submit = on_submit
        self._recalled: int | None = None  # The index in the history of the prompt that is shown.
        self._draft = ""  # What was being typed before a prompt was recalled.
        self._folded: dict[str, str] = {}  # The full text for each label.

    @property
    def whole_text(self) -> str:
        """The prompt's text, with each label replaced by the text that it stands for."""
        return re.sub(r"\[#\d+ [^\]]+\]", lambda label: self._folded.get(label.group(), label.group()), self.text)

    def check_labels(self) -> None:
        """Raise BadInput if a label is partly deleted, since the rest would be sent in place of its text."""
        for label in self._folded:
            if label not in self.text and label.partition(",")[0] in self.text:
                raise BadInput(f"The pasted text {label} is only partly deleted.", "Ctrl+Z brings it back.")

    def action_delete_left(self) -> None:
        """Handle Backspace, deleting a label as a whole."""
        row, column = self.cursor_location
        label = next((label for label in self._folded if self.document[row][:column].endswith(label)), None)
        if label and self.selection.is_empty:
            self.delete((row, column - len(label)), (row, column))
        else:
            super().action_delete_left()

    def put(self, text: str) -> None:
        """Replace the prompt's text, and move the cursor to the end."""
        self.load_text(self._fold(text, _TOO_LONG_TO_EDIT))
        self.move_cursor(self.document.end)

    def paste(self, text: str) -> None:
        """Insert text at the cursor, folding it if it is long."""
        self.move_cursor(self.replace(self._fold(unix_newlines(text), _LONG_PASTE), *self.selection).end_location)

    def stash(self) -> None:
        """Clear the prompt and add its text to the history, so that Up brings it back."""
        if (text := self.whole_text) and self._history[-1:] != [text]:
            self._history.append(text)
        self._recalled = None
        self.clear()

    async def catch_up(self) -> None:
        """Return once the keys that have been sent to the prompt so far are in its text."""
        reached = asyncio.Event()
        if self.call_later(reached.set):
            await reached.wait()

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()
        event.stop()
        self.paste(event.text)

    def on_key(self, event: events.Key) -> None:
        """Handle Enter and the newline keys here, since a binding can run out of order with nearby letters."""
        if event.key in ("enter", "ctrl+j", "shift+enter"):
            event.prevent_default()
            event.stop()
            if event.key != "enter":
                self.paste("\n")
            elif self.text.strip():
                self._on_submit()

    def action_recall(self, by: int) -> None:
        """Move the cursor up or down a line. From the first or last line, step through the history instead."""
        edge = self.navigator.is_first_wrapped_line if by < 0 else self.navigator.is_last_wrapped_line
        index = (len(self._history) if self._recalled is None else self._recalled) + by
        if not edge(self.cursor_location) or not 0 <= index <= len(self._history):
            (self.action_cursor_up if by < 0 else self.action_cursor_down)()
            return
        if self._recalled is None:
            self._draft = self.whole_text
        self._recalled = index if index < len(self._history) else None
        self.put(self._draft if self._recalled is None else self._history[index])

    async def action_delete_or_quit(self) -> None:
        await self.run_action("delete_right" if self.text else "app.command('exit')")

    def _fold(self, text: str, limits: tuple[int, int]) -> str:
        """Return a label in place of text that is too long or has control characters, or else the text itself."""
        lines = text.count("\n") + (not text.endswith("\n"))
        max_lines, max_characters = limits
        if lines <= max_lines and len(text) <= max_characters and visible(text) == text:
            return text
        label = f"[#{len(self._folded) + 1} {plural(lines, 'line')}, {plural(len(text), 'character')}]"
        self._folded[label] = text
        return label
