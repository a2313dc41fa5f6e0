"""What an empty chat shows: the model and the hardware, recent chats to resume, and prompts to try."""

import time
from collections.abc import Callable
from typing import NamedTuple

from textual import events
from textual.binding import Binding
from textual.content import Content

from tpuchat import text
from tpuchat.session.session import Session
from tpuchat.session.wording import describe_hardware
from tpuchat.store.history import Chat
from tpuchat.tui.paint import MUTED, clickable, heading, key_values, plain, spaced, spread
from tpuchat.tui.widgets.lines import Lines, LiveLines
from tpuchat.tui.wrapping import wrapped

_TALL = 36  # From this many rows, there is room for the logo, more chats and the tour.
_MOST_CHATS, _MOST_CHATS_WHEN_TALL = 3, 5
_WIDEST = 90
_LOGO = (
    "╺┳╸┏━┓╻ ╻┏━╸╻ ╻┏━┓╺┳╸",
    " ┃ ┣━┛┃ ┃┃  ┣━┫┣━┫ ┃ ",
    " ╹ ╹  ┗━┛┗━╸╹ ╹╹ ╹ ╹ ",
)
_QUESTIONS = (
    "In two sentences, what is a KV cache?",
    "Write a Python function for softmax.",
    "Write a haiku about matrix multiplication.",
)
_TEXTS_TO_COMPLETE = ("The capital of France is", "def softmax(x):", "Once upon a time,")
_TOUR = [
    ("F2", "See what the chips and the compiler are doing"),
    ("F5", "See how likely each token was, and pick another"),
    ("F6", "Change how the model is sharded across chips"),
    ("Ctrl+P", "Find any command by what it does"),
]


class Title(LiveLines):
    """Names the model and the hardware."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def lay_out(self, width: int) -> list[Content]:
        engine, options = self._session.engine, self._session.settings.engine
        if engine.loaded:
            model, adapter = engine.loaded.setup.model, engine.loaded.setup.adapter
        else:
            model, adapter = (
                options.model or (engine.plan.model if engine.plan else "The default model"),
                options.adapter,
            )
        lines = wrapped(
            plain(model, "bold $text-accent") + plain(f" + {adapter}" if adapter else "", "$text-accent"), width
        )
        facts = [describe_hardware(engine.placed.hardware)] if engine.placed else []
        if plan := engine.plan:
            facts += [plan.quantize or plan.dtype, f"context of {plan.context:,} tokens"]
        logo = [plain(line, "$text-primary") for line in _LOGO] if self.app.size.height >= _TALL else []
        return spaced(logo, [*lines, *wrapped(plain(" · ".join(facts), MUTED), width)])


class _Choice(NamedTuple):
    label: str
    details: str
    value: Chat | str


class Suggestions(Lines, can_focus=True):
    """Recent chats and prompts to try, which the mouse or the arrow keys choose from."""

    DEFAULT_CSS = "Suggestions { height: 1fr; }"  # In a short terminal it is cut, so that the title stays in view.
    ALLOW_SELECT = False
    FOCUS_ON_CLICK = False
    BINDINGS = [Binding("up", "move(-1)"), Binding("down", "move(1)"), Binding("enter", "choose")]

    def __init__(self, session: Session, on_choice: Callable[[Chat | str], None]) -> None:
        super().__init__()
        self._session, self._on_choice = session, on_choice
        self._choices: list[_Choice] = []
        self._cursor = 0

    def lay_out(self, width: int) -> list[Content]:
        session, is_tall = self._session, self.app.size.height >= _TALL
        chats = [
            _Choice(
                chat.title or "Untitled",
                f"{session.names.short(chat.model)}  {text.ago(time.time() - chat.updated_at)}",
                chat,
            )
            for chat in session.chats.recent(_MOST_CHATS_WHEN_TALL if is_tall else _MOST_CHATS)
        ]
        prompts = _TEXTS_TO_COMPLETE if session.is_in_completion_mode else _QUESTIONS
        self._choices = [*chats, *(_Choice(prompt, "", prompt) for prompt in prompts)]
        self._cursor = min(self._cursor, len(self._choices) - 1)
        rows = [self._row(index, min(width, _WIDEST)) for index in range(len(self._choices))]
        return spaced(
            [heading("Recent chats") + plain("  Ctrl+F searches them all", MUTED), *rows[: len(chats)]]
            if chats
            else [],
            [heading("Prompts to try"), *rows[len(chats) :]],
            [heading("Things to explore"), *(line.pad_left(2) for line in key_values(_TOUR))]
            if is_tall or not chats
            else [],
        )

    def on_focus(self) -> None:
        self.redraw()

    def on_key(self, event: events.Key) -> None:
        """Pass typing on to the prompt, as a paste is. Otherwise the transcript would take the letters as its keys."""
        if event.is_printable and event.character:
            event.stop()
            self.post_message(events.Paste(event.character))

    def on_blur(self) -> None:
        self.redraw()

    def action_move(self, by: int) -> None:
        if self._choices:  # A key can come before the list is first drawn.
            self._cursor = (self._cursor + by) % len(self._choices)
            self.redraw()

    def action_choose(self, index: int | None = None) -> None:
        index = self._cursor if index is None else index
        if index < len(self._choices):
            self._on_choice(self._choices[index].value)

    def _row(self, index: int, width: int) -> Content:
        choice, is_selected = self._choices[index], self.screen.focused is self and index == self._cursor
        label = plain(
            f"{'❯' if is_selected else ' '} {text.one_line(choice.label, width)}", "bold" if is_selected else ""
        )
        details = plain(choice.details, MUTED) if len(choice.details) < width * 2 // 3 else Content("")
        return clickable(spread(label, details, width), f"choose({index})")
