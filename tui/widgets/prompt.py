import re
from collections.abc import Callable

from textual import events
from textual.binding import Binding
from textual.widgets import TextArea

from tpuchat.errors import BadInput
from tpuchat.text import plural, unix_newlines, visible

_LONG_PASTE = (8, 1000)  # Lines, characters.
_TOO_LONG_TO_EDIT = (400, 40_000)


class Prompt(TextArea):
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
        """`on_submit` is called at once, not through a message, so that it sees no key typed after Enter."""
        super().__init__(placeholder="Ask anything, or type / for commands", highlight_cursor_line=False)
        self.cursor_blink = False  # A blink is a repaint over SSH.
        self._history = history
        self._on_submit = on_submit
        self._recalled: int | None = None
        self._draft = ""
        self._folded: dict[str, str] = {}

    @property
    def whole_text(self) -> str:
        """With every folded paste put back."""
        return re.sub(r"\[#\d+ [^\]]+\]", lambda label: self._folded.get(label.group(), label.group()), self.text)

    def check_labels(self) -> None:
        """Half a label would be sent in place of the text that it stood for."""
        for label in self._folded:
            if label not in self.text and label.partition(",")[0] in self.text:
                raise BadInput(f"The pasted text {label} is only partly deleted.", "Ctrl+Z brings it back.")

    def action_delete_left(self) -> None:
        row, column = self.cursor_location
        label = next((label for label in self._folded if self.document[row][:column].endswith(label)), None)
        if label and self.selection.is_empty:
            self.delete((row, column - len(label)), (row, column))
        else:
            super().action_delete_left()

    def put(self, text: str) -> None:
        self.load_text(self._fold(text, _TOO_LONG_TO_EDIT))
        self.move_cursor(self.document.end)

    def paste(self, text: str) -> None:
        self.move_cursor(self.replace(self._fold(unix_newlines(text), _LONG_PASTE), *self.selection).end_location)

    def stash(self) -> None:
        """Empty the prompt. Up brings the text back."""
        if (text := self.whole_text) and self._history[-1:] != [text]:
            self._history.append(text)
        self._recalled = None
        self.clear()

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()
        event.stop()
        self.paste(event.text)

    def on_key(self, event: events.Key) -> None:
        """Not bindings, which would overtake or trail the letters typed just before them."""
        if event.key in ("enter", "ctrl+j", "shift+enter"):
            event.prevent_default()
            event.stop()
            if event.key != "enter":
                self.paste("\n")
            elif self.text.strip():
                self._on_submit()

    def action_recall(self, by: int) -> None:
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
        """A label in place of text that is long, or that the terminal would act on."""
        lines = text.count("\n") + (not text.endswith("\n"))
        if lines <= limits[0] and len(text) <= limits[1] and visible(text) == text:
            return text
        label = f"[#{len(self._folded) + 1} {plural(lines, 'line')}, {plural(len(text), 'character')}]"
        self._folded[label] = text
        return label
