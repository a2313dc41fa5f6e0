"""The Attention tab of the Tokens screen."""

from bisect import bisect_right
from collections.abc import Sequence
from heapq import nlargest
from typing import TYPE_CHECKING, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Static

from tpuchat import logs
from tpuchat.protocol.queries import Attention, ExplainPrompt, Piece
from tpuchat.protocol.records import Problem
from tpuchat.session import internals
from tpuchat.session.follower import Follower
from tpuchat.store.history import Message
from tpuchat.tui.paint import MUTED, bar, plain
from tpuchat.tui.probability import Shade
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.flow import label
from tpuchat.tui.widgets.stats import StatsBox
from tpuchat.tui.widgets.table import TableBox
from tpuchat.tui.widgets.token_view import TokenView

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

_FAINT = Shade("", "", "")
_SHADES = (
    Shade("", "on $warning 13%", "italic $text-secondary", in_256=("on #3a3a3a", "on #ffffd7")),
    Shade("", "on $warning 32%", "underline $text-warning", in_256=("#ffffff on #875f00", "on #ffff87")),
    Shade("", "bold on $error 55%", "bold underline $text-error", in_256=("bold on #af0000", "bold on #ffafaf")),
)
_FLOORS = (0.05, 0.2, 0.5)  # Where each shade begins, as a share of the largest weight after the first token's.
_FIRST = Shade("first", "bold on $accent 36%", "bold $text-accent")
_UNREAD = Shade("", MUTED, MUTED)
_LISTED, _BAR_CELLS = 40, 6
_MOST_KEPT = 64  # An answer has a number for every token of the context.


class _Place(NamedTuple):
    position: int  # Of the token that was chosen, among those of the prompt and the reply.
    layer: int | None  # None is the mean of them all.
    head: int | None


class AttentionView(TokenView, can_focus=True):
    """Shades the prompt and the reply by what the model looked at when it chose the token under the cursor."""

    DEFAULT_CSS = """
    AttentionView {
        .sink { padding: 0 2; color: $text-muted; }
        &.-tiny .sink, &.-narrow TableBox { display: none; }
        &.-narrow .beside { height: auto; }
    }
    """
    BINDINGS = [
        Binding("left", "step(-1)", "Token", key_display="←→"),
        Binding("right", "step(1)", show=False),
        Binding("up", "layer(-1)", "Layer", key_display="↑↓"),
        Binding("down", "layer(1)", show=False),
        Binding("h", "head(1)", "Head", key_display="h H"),
        Binding("H", "head(-1)", show=False),
        Binding("m", "mean", "Mean of all"),
    ]

    def __init__(self, page: "Page", message: Message) -> None:
        super().__init__("Prompt and reply")
        self.reply_index = 0  # The reply's token that the cursor is on, or was on last.
        self._page, self._message = page, message
        self._ids: list[int] = []
        self._texts: list[str] = []
        self._prompt_length = 0
        self._layer: int | None = None
        self._head: int | None = None
        self._layers: list[int] = []  # These two are known from the first answer on.
        self._heads = 0
        self._listed: list[int] = []
        self._follower = Follower(self._ask, self._show_answer, most_kept=_MOST_KEPT)
        self._choice = StatsBox("Attention")
        self._top = TableBox("Looked at most", text_columns=[1, 2])
        self._sink = Static(classes="sink")

    def compose(self) -> ComposeResult:
        yield Vertical(self.flow, self._sink, classes="main")
        yield Vertical(self._choice, self._top, classes="beside")

    def on_mount(self) -> None:
        self.run_worker(self._follower.run)  # type: ignore[arg-type]

    def on_focus(self) -> None:
        if not self._ids:
            self.flow.show_note("Reading the prompt…")
        self._page.run_in_background(self._load, group="attention")

    def on_box_clicked(self, event: Box.Clicked) -> None:
        if event.box is self._top:
            self._top.pick(event.index)
            self.flow.reveal_token(self._listed[event.index])
        else:
            self.move_to(event.index)

    def move_to(self, index: int) -> None:
        super().move_to(max(index, 1))  # Nothing comes before the first token.

    def cursor_moved(self, index: int) -> None:
        if index >= self._prompt_length:
            self.reply_index = index - self._prompt_length
            where = f"Reply token {self.reply_index + 1:,} of {len(self._ids) - self._prompt_length:,}"
        else:
            where = f"Prompt token {index + 1:,} of {self._prompt_length:,}"
        self.flow.border_title = plain(where)
        self._follow()

    def action_first(self) -> None:
        self.move_to(self._prompt_length)

    def action_turn_page(self, by: int) -> None:
        """Scroll and leave the cursor, so that the heat map of a long prompt can be read."""
        self.flow.scroll_relative(y=by * max(self.flow.size.height - 1, 1), animate=False)

    def action_layer(self, by: int) -> None:
        self._layer = _next_choice(self._layers, self._layer, by)
        self._follow()

    def action_head(self, by: int) -> None:
        self._head = _next_choice(range(self._heads), self._head, by)
        self._follow()

    def action_mean(self) -> None:
        self._layer = self._head = None
        self._follow()

    async def _load(self) -> None:
        """Read the tokens, of which there are more each time if the reply is still being written."""
        session = self._page.session
        try:
            reply = session.tree.reply_from_current_model(self._message, same_adapter=True)
            if (ids := reply.prompt_token_ids + reply.token_ids) != self._ids:
                pieces = await session.client.ask(ExplainPrompt(ids, []), list[Piece])
                self._ids, self._texts = ids, [piece.text for piece in pieces]
        except Exception as error:
            self.flow.show_note(f"✗ {logs.client_problem(error)}", "$text-error")
            return
        self._prompt_length = len(reply.prompt_token_ids)
        self.show_tokens(self._texts, [_FAINT] * len(ids))
        self.move_to(self._prompt_length + self.reply_index)

    async def _ask(self, place: _Place) -> Attention:
        session = self._page.session
        session.tree.reply_from_current_model(self._message, same_adapter=True)  # The model may have changed since.
        return await internals.attention(session, self._ids[: place.position], place.layer, place.head)

    def _follow(self) -> None:
        if self._ids:
            self._follower.follow(_Place(self.flow.cursor, self._layer, self._head))
            self._show_answer()

    def _show_answer(self) -> None:
        answer, position = self._follower.answer, self.flow.cursor
        shades = [_FAINT] * position
        if isinstance(answer, Attention):
            self._layers, self._heads = answer.layers, answer.heads
            shades = self._shades_of(answer.weights)
            self._list(answer.weights)
        elif isinstance(answer, Problem):
            self._top.show_note(f"✗ {answer}", "$text-error")
        else:
            self._top.show_note("Waiting for the engine…")
        self.flow.shade(shades + [_UNREAD] * (len(self._ids) - position))
        self._choice.show(
            [
                ("Choosing", label(self._texts[position])),
                ("Layer", _describe_choice(self._layers, self._layer)),
                ("Head", _describe_choice(range(self._heads), self._head)),
            ]
        )

    def _shades_of(self, weights: list[float]) -> list[Shade]:
        """Shade the weights, and explain the scale. It leaves out the first token, which would drown the others."""
        peak = max(weights[1:], default=0) or 1
        floors = [peak * share for share in _FLOORS]
        legend = (shade._replace(label=f"{_percent(floor)}+") for shade, floor in zip(_SHADES, floors, strict=True))
        self.flow.show_legend((*legend, _FIRST))
        sink = f"The first token has {_percent(weights[0])}. It is often an attention sink, so the scale leaves it out."
        self._sink.update(plain(sink))
        scale = (_FAINT, *_SHADES)
        return [_FIRST, *(scale[bisect_right(floors, weight)] for weight in weights[1:])]

    def _list(self, weights: list[float]) -> None:
        self._listed = nlargest(_LISTED, range(len(weights)), key=weights.__getitem__)
        peak = max(weights[1:], default=0) or 1
        rows = [
            (_percent(weights[at]), _bar(weights[at] / peak), label(self._texts[at]), f"#{at + 1:,}")
            for at in self._listed
        ]
        self._top.show([("WEIGHT", "", "TOKEN", "AT"), *rows])
        self._top.pick(None)


def _next_choice(choices: Sequence[int], current: int | None, by: int) -> int | None:
    """Step through the mean and then each choice, wrapping around at the ends."""
    ring = [None, *choices]
    return ring[((ring.index(current) if current in ring else 0) + by) % len(ring)]


def _describe_choice(choices: Sequence[int], current: int | None) -> str:
    if current is None:
        return f"mean of all {len(choices) or ''}"
    return f"{current} ({choices[0]} to {choices[-1]})"


def _bar(share: float) -> Content:
    """The first token's weight can be beyond the end of the scale."""
    return plain("█" * (_BAR_CELLS - 1) + "▸", "$text-accent") if share > 1 else bar(share, _BAR_CELLS)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else f"{100 * share:.1g}%"
