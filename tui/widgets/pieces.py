"""The Prompt and Tokenizer tabs of the Tokens screen."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input

from tpuchat import logs
from tpuchat.protocol.queries import ExplainPrompt, Piece, Tokenize
from tpuchat.store.history import Message
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, fit, plain
from tpuchat.tui.probability import Shade
from tpuchat.tui.widgets.box import Box, marker
from tpuchat.tui.widgets.flow import TokenFlow, label
from tpuchat.tui.widgets.stats import StatsBox
from tpuchat.tui.widgets.token_view import TokenView

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

_MESSAGE = Shade("messages", "on $primary 28%", "$text-primary")
_TEMPLATE = Shade("template", "on $foreground 10%", f"italic {MUTED}", MUTED)
_SPECIAL = Shade("special", "bold on $accent 36%", "bold $text-accent", "$text-accent")
_CACHED = Shade("cached", "underline", "underline", "$text-success")
_ALTERNATING = [
    Shade("", f"on ${name} 28%", f"$text-{name}") for name in ("primary", "success", "warning", "secondary")
]
_BYTES_FROM = 44  # The table has room for a column of bytes from this width.
_EXAMPLE = "Tokenizers split unfamiliar words, 1234567 and naïve cafés in surprising ways."


class PieceTable(Box):
    """Lists tokens with their ids and bytes, under a row of headings that does not scroll."""

    def __init__(self) -> None:
        super().__init__("All tokens")
        self._pieces: Sequence[Piece] = ()
        self._cursor = 0

    def show(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self.redraw()

    def move_to(self, index: int) -> None:
        self._cursor = index
        self.refresh()
        self.call_after_refresh(self.reveal, index, 2)

    def count_rows(self, width: int) -> int:
        return len(self._pieces) + 1 if self._pieces else 0

    def row(self, y: int, width: int) -> Content:
        has_bytes = width >= _BYTES_FROM
        text_cells = 16 if has_bytes else max(width - 11, 1)
        if y == self.scroll_offset.y:
            return plain(f"  {'Id':>6}  {'Text':<{text_cells}} {'Bytes' * has_bytes}", MUTED)
        piece, is_current = self._pieces[y - 1], y - 1 == self._cursor
        text = fit(plain(label(piece.text)), text_cells)
        start = Content.assemble(marker(is_current), f"{piece.id:>6}  ", text, " ")
        row = start + fit(plain(piece.hex, MUTED), width - start.cell_length) if has_bytes else start
        return self.highlighted(row, width) if is_current else row

    def item_at(self, x: int, y: int) -> int | None:
        return None if y == self.scroll_offset.y else y - 1


class PiecesView(TokenView):
    """Shows tokens as running text, beside a table of their ids and bytes. A click on a token moves the cursor."""

    DEFAULT_CSS = """
    PiecesView {
        .ids { display: none; }
        &.-tall .ids { display: block; }
        &.-short .summary, &.-narrow .summary, &.-narrow PieceTable { display: none; }
        &.-narrow .beside { height: auto; max-height: 50%; }
    }
    """

    def __init__(self, page: "Page", title: str) -> None:
        super().__init__(title)
        self._page = page
        self._pieces: list[Piece] = []
        self._ids, self._summary = TokenFlow("Ids").add_class("ids"), StatsBox("Summary").add_class("summary")
        self._details, self._table = StatsBox("Token"), PieceTable()

    def compose(self) -> ComposeResult:
        yield Vertical(*self.above_tokens(), self.flow, self._ids, self._summary, classes="main")
        yield Vertical(self._details, self._table, classes="beside")

    def above_tokens(self) -> list[Widget]:
        return []

    def details_of(self, index: int) -> list[tuple[str, str]]:
        piece = self._pieces[index]
        return [("Text", label(piece.text)), ("Id", str(piece.id)), ("Bytes", piece.hex)]

    def cursor_moved(self, index: int) -> None:
        self._ids.move_to(index)
        self._table.move_to(index)
        self._details.border_title = plain(f"Token {index + 1:,} of {len(self._pieces):,}")
        self._details.show(self.details_of(index))

    def on_box_clicked(self, event: Box.Clicked) -> None:
        self.move_to(event.index)

    def _show_pieces(self, pieces: list[Piece], shades: Sequence[Shade]) -> None:
        self._pieces = pieces
        self.show_tokens([piece.text for piece in pieces], shades)
        self._ids.show([str(piece.id) for piece in pieces], shades)
        self._table.show(pieces)
        self._details.border_title = plain("Token")
        self._details.show([])

    def _show_error(self, error: Exception) -> None:
        self._show_pieces([], [])
        self._summary.show([])
        self.flow.show_note(f"✗ {logs.client_problem(error)}", "$text-error")


class PromptView(PiecesView, can_focus=True):
    """Shows the exact tokens of a reply's prompt, marking those that are special, cached or from the template."""

    BINDINGS = [
        Binding("left", "step(-1)", "Move by token", key_display="←→"),
        Binding("right", "step(1)", show=False),
        Binding("up", "change_line(-1)", "Move by line", key_display="↑↓"),
        Binding("down", "change_line(1)", show=False),
    ]

    def __init__(self, page: "Page", message: Message) -> None:
        super().__init__(page, "What the model saw")
        self._message = message
        self._cached = 0

    def on_focus(self) -> None:
        if not self._pieces:
            self.flow.show_note("Reading the prompt…")
            self._page.run_in_background(self._load, group="prompt")

    def details_of(self, index: int) -> list[tuple[str, str]]:
        piece = self._pieces[index]
        source = "the chat template" if piece.injected else "a message"
        marks = {"Special": piece.special, "Cached": index < self._cached}
        answers = ((name, "yes" if applies else "no") for name, applies in marks.items())
        return [*super().details_of(index), ("From", source), *answers]

    async def _load(self) -> None:
        session = self._page.session
        try:
            reply = session.tree.reply_from_current_model(self._message)
            turns = session.conversation.turns_before(self._message)
            pieces = await session.client.ask(ExplainPrompt(reply.prompt_token_ids, turns), list[Piece])
            eos_ids = session.engine.loaded.eos_ids if session.engine.loaded else []
            eos_pieces = await session.client.ask(ExplainPrompt(eos_ids, []), list[Piece])
        except Exception as error:
            self._show_error(error)
            return
        # A branch also reuses the start of its reply, which is not part of the prompt.
        self._cached = min(reply.cached_tokens, len(pieces))
        kinds = [_kind(piece) for piece in pieces]
        counts = Counter(kinds) + Counter({_CACHED: self._cached})
        legend = (_MESSAGE, _TEMPLATE, _SPECIAL, _CACHED)
        figures = [("Length", plural(len(pieces), "token"))]
        for number, piece in enumerate(eos_pieces):
            figures.append(("" if number else "Stops at", f"{label(piece.text)} (id {piece.id})"))
        self._summary.show(figures, [(shade, counts[shade]) for shade in legend], len(pieces))
        self.flow.show_legend(legend)
        self._show_pieces(pieces, [*map(_as_cached, kinds[: self._cached]), *kinds[self._cached :]])
        self.move_to(0)


class Playground(PiecesView):
    """Tokenizes whatever the user types, or an example until they do."""

    BINDINGS = [
        Binding("up", "step(-1)", "Move by token", key_display="↑↓", priority=True),
        Binding("down", "step(1)", show=False, priority=True),
    ]

    def __init__(self, page: "Page") -> None:
        super().__init__(page, "Tokens")
        self._input = Input(placeholder="Type some text to see its tokens")

    def above_tokens(self) -> list[Widget]:
        return [self._input]

    def on_show(self) -> None:
        self.on_input_changed()

    def on_input_changed(self) -> None:
        self._page.run_in_background(partial(self._tokenize, self._input.value), group="tokenizer")

    async def _tokenize(self, typed: str) -> None:
        text = typed or _EXAMPLE
        try:
            pieces = await self._page.session.client.ask(Tokenize(text), list[Piece])
        except Exception as error:
            self._show_error(error)
            return
        figures = [("Tokens", f"{len(pieces):,}"), ("Characters", f"{len(text):,}")]
        figures.append(("Bytes", f"{len(text.encode()):,}"))
        if pieces:
            figures.append(("Per token", f"{len(text) / len(pieces):.1f} characters"))
        self._summary.show(figures)
        self.flow.border_title = plain("Your text as tokens" if typed else "An example")
        shades = [_SPECIAL if piece.special else _ALTERNATING[index % 4] for index, piece in enumerate(pieces)]
        self._show_pieces(pieces, shades)
        self.move_to(len(pieces) - 1 if typed else 0)


def _kind(piece: Piece) -> Shade:
    return _SPECIAL if piece.special else _TEMPLATE if piece.injected else _MESSAGE


def _as_cached(shade: Shade) -> Shade:
    return shade._replace(tinted=f"{shade.tinted} underline", untinted=f"{shade.untinted} underline")
