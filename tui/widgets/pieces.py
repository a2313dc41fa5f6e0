"""The Prompt and Tokenizer tabs of the Tokens screen."""

from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import Input, Static

from tpuchat.protocol.queries import ExplainPrompt, Piece, Tokenize
from tpuchat.store.history import Message
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, plain, stack, token
from tpuchat.tui.widgets.flow import TokenFlow

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

_SPECIAL, _INJECTED, _CACHED = "bold $text-accent", f"italic {MUTED}", "underline"
_ALTERNATING = ("$text-primary", "underline $text-warning", "$text-success", "underline $text-accent")
_MAX_ROWS = 300


class PromptView(Vertical, can_focus=True):
    """Shows the exact tokens of a reply's prompt, marking those that are special, cached or from the template."""

    BINDINGS = [
        Binding("left", "move(-1)", "Token", key_display="←→"),
        Binding("right", "move(1)", show=False),
        Binding("up,pageup", "move(-20)", "Jump", key_display="↑↓"),
        Binding("down,pagedown", "move(20)", show=False),
    ]

    def __init__(self, page: "Page", message: Message) -> None:
        super().__init__()
        self._page, self._message = page, message
        self._pieces: list[Piece] = []
        self._cached, self._eos_tokens = 0, ""
        self._flow, self._detail = TokenFlow(), Static(classes="detail")

    def compose(self) -> ComposeResult:
        legend = (("yours", ""), ("from the template", _INJECTED), ("special", _SPECIAL), ("from the cache", _CACHED))
        yield VerticalScroll(self._flow, can_focus=False)
        yield Static(Content("  ").join(plain(*item) for item in legend), classes="legend")
        yield self._detail

    def on_focus(self) -> None:
        if not self._pieces:
            self._page.run_in_background(self._load)

    def action_move(self, by: int) -> None:
        if not self._pieces:
            return
        self._flow.move_to(self._flow.cursor + by)
        index = self._flow.cursor
        piece = self._pieces[index]
        kinds = [("special", piece.special), ("from the template", piece.injected), ("cached", index < self._cached)]
        details = " · ".join([f"id {piece.id}", piece.hex[:36], *(kind for kind, applies in kinds if applies)])
        summary = (
            f"Token {index + 1} of {len(self._pieces)}; {self._cached} came from the cache. EOS: {self._eos_tokens}"
        )
        self._detail.update(stack([plain(token(piece.text), "bold") + plain(f"  {details}"), plain(summary, MUTED)]))

    async def _load(self) -> None:
        session = self._page.session
        reply, turns = (
            session.tree.reply_from_current_model(self._message),
            session.conversation.turns_before(self._message),
        )
        pieces = await session.client.ask(ExplainPrompt(reply.prompt_token_ids, turns), list[Piece])
        eos_ids = session.engine.loaded.eos_ids if session.engine.loaded else []
        eos_pieces = await session.client.ask(ExplainPrompt(eos_ids, []), list[Piece])
        self._pieces, self._cached = pieces, reply.cached_tokens
        self._eos_tokens = ", ".join(f"{token(piece.text)} ({piece.id})" for piece in eos_pieces) or "none"
        self._flow.show([(piece.text, self._style(index, piece)) for index, piece in enumerate(pieces)])
        self.action_move(0)

    def _style(self, index: int, piece: Piece) -> str:
        kind = _SPECIAL if piece.special else _INJECTED if piece.injected else ""
        return f"{kind} {_CACHED}".strip() if index < self._cached else kind


class Playground(Vertical):
    """Tokenizes whatever the user types, and shows each token's id, text and bytes."""

    def __init__(self, page: "Page") -> None:
        super().__init__()
        self._page = page
        self._coloured, self._table = Static(classes="legend"), Static()

    def compose(self) -> ComposeResult:
        yield Input(placeholder="Type to see the model's tokens")
        yield VerticalScroll(self._coloured, self._table, can_focus=False)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._page.run_in_background(lambda: self._show(event.value))

    async def _show(self, text: str) -> None:
        pieces = await self._page.session.client.ask(Tokenize(text), list[Piece])
        shown = [plain(token(piece.text) or "◌", _ALTERNATING[index % 4]) for index, piece in enumerate(pieces)]
        self._coloured.update(Content("").join(shown))
        rows = [
            plain(f"{piece.id:>7}  ") + text.truncate(22, ellipsis=True, pad=True) + plain(piece.hex, MUTED)
            for piece, text in zip(pieces[:_MAX_ROWS], shown, strict=False)
        ]
        self._table.update(stack(["", plain(f"{'id':>7}  {'text':<22}bytes", MUTED), *rows] if rows else []))
        self._page.show_status(f"{plural(len(pieces), 'token')}, {plural(len(text), 'character')}")
