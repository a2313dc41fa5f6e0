"""Modal dialogs."""

from collections.abc import Sequence
from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from tpuchat.text import visible
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.screens.overlay import Overlay
from tpuchat.tui.widgets.completions import Completions, paths

_Result = TypeVar("_Result")


class Dialog(ModalScreen[_Result | None], Overlay[_Result | None]):
    """A box over the screen. The result is None if the user cancels."""

    DEFAULT_CSS = "Dialog { align: center middle; }"
    BINDINGS = [Binding("escape", "dismiss(None)")]


class Confirm(Dialog[bool]):
    """Asks a yes-or-no question."""

    BINDINGS = [Binding("y", "dismiss(True)"), Binding("n", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question))
            yield Static(plain("y yes · n no", MUTED))


class AskText(Dialog[str]):
    """Asks for one line of text."""

    def __init__(self, question: str, text: str = "") -> None:
        super().__init__()
        self._question, self._text = question, text

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question))
            yield Input(visible(self._text))
            yield Static(plain("Enter accepts · Esc cancels", MUTED))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)


class AskPath(AskText):
    """Asks for a path, which Tab completes."""

    BINDINGS = [Binding("tab", "complete(1)"), Binding("shift+tab", "complete(-1)")]

    def compose(self) -> ComposeResult:
        self._input, self._completions = Input(visible(self._text)), Completions(paths, self._put)
        with Vertical(classes="dialog"):
            yield Static(plain(self._question))
            yield from (self._input, self._completions)
            yield Static(plain("Enter accepts · Tab completes · Esc cancels", MUTED))

    def on_input_changed(self) -> None:
        self._completions.update(self._input.value)

    def action_complete(self, by: int) -> None:
        self._completions.complete(self._input.value, by)

    def _put(self, text: str) -> None:
        self._input.value = text
        self._input.cursor_position = len(text)


class Choose(Dialog[str]):
    """Asks the user to pick from a list."""

    def __init__(self, question: str, choices: Sequence[str], current: str = "") -> None:
        super().__init__()
        self._question, self._choices, self._current = question, choices, current

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question))
            options = OptionList(*map(plain, self._choices))
            options.highlighted = self._choices.index(self._current) if self._current in self._choices else 0
            yield options

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._choices[event.option_index])
