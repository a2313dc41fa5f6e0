"""The Activations screen, which shows how large each layer's output is, and where a NaN first arises."""

from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.widgets import Static

from tpuchat.plot import number
from tpuchat.protocol.queries import ExplainPrompt, LayerActivation, Piece
from tpuchat.protocol.records import Turn
from tpuchat.session import internals
from tpuchat.session.wording import describe_non_finite
from tpuchat.text import one_line, plural
from tpuchat.tui import commands
from tpuchat.tui.paint import plain
from tpuchat.tui.screens.page import Page
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.flow import label
from tpuchat.tui.widgets.plot import PlotBox
from tpuchat.tui.widgets.table import TableBox, row_bindings

_DEFAULT_PROMPT = "The quick brown fox jumps over the lazy dog."
_QUOTED_CHARACTERS = 44


class ActivationsScreen(Page):
    HEADING = "Activations"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (76, "-medium"), (110, "-wide")]
    DEFAULT_CSS = """
    ActivationsScreen {
        #verdict { padding: 0 1; }
        #figures { layout: horizontal; }
        TableBox { width: 42; }
        &.-wide TableBox { width: 48; }
        &.-narrow #figures { layout: vertical; }
        &.-narrow #plots { height: 2fr; }
        &.-narrow TableBox { width: 100%; }
    }
    """
    BINDINGS = [*row_bindings("Layer")]

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._layers: list[LayerActivation] = []
        self._verdict = Static(id="verdict")
        self._norms = PlotBox("Mean norm of a token, by layer", "not finite")
        self._largest = PlotBox("Largest absolute value, by layer", "not finite")
        self._table = TableBox("Each layer's output", text_columns=[3])

    def body(self) -> ComposeResult:
        yield self._verdict
        yield Container(Vertical(self._norms, self._largest, id="plots"), self._table, id="figures")

    def on_mount(self) -> None:
        self.run_in_background(self._measure)

    def on_box_clicked(self, event: Box.Clicked) -> None:
        self._move_to(event.index)

    def action_step(self, by: int) -> None:
        self._move_to((self._table.picked or 0) + by)

    def _move_to(self, index: int) -> None:
        self._table.pick(index)
        if (picked := self._table.picked) is not None:
            self._table.border_subtitle = plain(self._layers[picked].name)
            self._norms.show([(layer.layer, layer.norm) for layer in self._layers], picked)
            self._largest.show([(layer.layer, layer.max) for layer in self._layers], picked)

    async def _measure(self) -> None:
        await self.wait_for_the_model()
        self.show_status("Running the model…")
        subject, ids, texts = await self._unfinished_reply() or await self._prompt()
        self.set_heading_detail(f"{subject} · {plural(len(ids), 'token')}")
        found = await internals.activations(self.session, ids)
        self.show_status()
        mark, style = ("✗", "$text-error") if found.first_non_finite else ("✓", "$text-success")
        self._verdict.update(plain(f"{mark} {describe_non_finite(found)}", style))
        self._layers = layers = found.layers
        broken = [index for index, layer in enumerate(layers) if layer.norm is None]
        rows = [("LAYER", "NORM", "LARGEST", "AT TOKEN"), *(_row(layer, texts) for layer in layers)]
        self._table.show(rows, dict.fromkeys(broken, "$text-error"))
        self._move_to(broken[0] if broken else 0)

    async def _unfinished_reply(self) -> tuple[str, list[int], list[str]] | None:
        """Return what the model had read when the chat's last reply broke off, since a NaN may have done that."""
        session = self.session
        if self.argument or self._draft or not (branch := session.conversation.branch):
            return None
        reply, loaded = session.conversation.reply(branch[-1]), session.engine.loaded
        if not (reply and loaded and reply.setup == loaded.setup and reply.finish_reason == "cancelled"):
            return None
        ids = reply.prompt_token_ids + reply.token_ids
        pieces = await session.client.ask(ExplainPrompt(ids, []), list[Piece])
        return "This chat's prompt and its unfinished reply", ids, [piece.text for piece in pieces]

    async def _prompt(self) -> tuple[str, list[int], list[str]]:
        turns = self.session.conversation.turns
        asked = [index for index, turn in enumerate(turns) if turn.role == "user"]
        if self.argument or not (self._draft or asked):
            text = self.argument or _DEFAULT_PROMPT
            subject, turns = f"“{one_line(text, _QUOTED_CHARACTERS)}”", internals.as_first_message(self.session, text)
        elif self._draft:
            subject, turns = "This chat with your unsent message", [*turns, Turn("user", self._draft)]
        else:
            subject, turns = "This chat's prompt", turns[: asked[-1] + 1]
        encoded = await internals.encode_prompt(self.session, turns)
        for notice in encoded.notices:
            self.notify(notice)
        return subject, encoded.ids, encoded.texts

    @property
    def _draft(self) -> str:
        """The message in the prompt, which is where one that gave a NaN is put back."""
        typed = self.chat_app.chat.prompt.whole_text
        return typed if typed.strip() and not commands.is_command(typed) else ""


def _row(layer: LayerActivation, texts: list[str]) -> tuple[str, ...]:
    if layer.norm is None or layer.max is None or layer.max_at is None:
        return str(layer.layer), "×", "×", "not finite"
    return str(layer.layer), number(layer.norm), number(layer.max), f"#{layer.max_at + 1} {label(texts[layer.max_at])}"
