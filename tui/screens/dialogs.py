"""Modal dialogs."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from tpuchat.text import visible
from tpuchat.tui.paint import MUTED, plain


class Confirm(ModalScreen[bool]):
    """Asks a yes-or-no question."""

    BINDINGS = [Binding("y", "dismiss(True)"), Binding("n,escape", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question))
            yield Static(plain("y yes · n no", MUTED))


class AskText(ModalScreen[str | None]):
    """Asks for one line of text. The result is None if the user cancels."""

    BINDINGS = [Binding("escape", "dismiss(None)")]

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


class Choose(ModalScreen[str | None]):
    """Asks the user to pick from a list. The result is None if the user cancels."""

    BINDINGS = [Binding("escape", "dismiss(None)")]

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
