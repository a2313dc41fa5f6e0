"""The logit lens screen, which shows what each layer predicts at one token of a reply."""

import math

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from tpuchat.protocol.queries import LayerGuess, Lens
from tpuchat.store.history import Message
from tpuchat.tui.paint import MUTED, bar, plain, stack, token
from tpuchat.tui.screens.page import Page


class LensScreen(Page):
    HEADING = "Logit lens"

    def __init__(self, message: Message, token_index: int) -> None:
        super().__init__()
        self._message, self._token_index = message, token_index

    def body(self) -> ComposeResult:
        yield VerticalScroll(Static(id="layers"))

    def on_mount(self) -> None:
        self.run_in_background(self._load)

    async def _load(self) -> None:
        reply = self.session.tree.reply_from_current_model(self._message, same_adapter=True)
        chosen = reply.logprobs[self._token_index]
        self.set_heading_detail(f"what each layer predicts in place of {token(chosen.text)}")
        waiting = self.set_interval(0.3, lambda: self.show_status(self.session.engine.activity))
        try:
            query = Lens(reply.prompt_token_ids + reply.token_ids[: self._token_index], chosen.id)
            layers = await self.session.client.ask(query, list[LayerGuess])
        finally:
            waiting.stop()
        self.show_status()
        header = plain(f"layer  {'chosen token':<19}top predictions", MUTED)
        self.query_one("#layers", Static).update(
            stack([header, *(_row(layer, chosen.id) for layer in reversed(layers))])
        )


def _row(layer: LayerGuess, chosen_id: int) -> Content:
    probability = math.exp(layer.chosen_logprob)
    guesses = (
        plain(f"{math.exp(guess.logprob):4.0%} ", MUTED)
        + plain(token(guess.text), "bold $text-success" if guess.id == chosen_id else "").truncate(
            12, ellipsis=True, pad=True
        )
        for guess in layer.top[:3]
    )
    return (
        plain(f"{layer.layer:>5}  ")
        + bar(probability, 10)
        + plain(f" {probability:6.1%}  ")
        + Content("").join(guesses)
    )
