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

    def __init__(self, message: Message, place: int) -> None:
        super().__init__()
        self._message, self._place = message, place

    def body(self) -> ComposeResult:
        yield VerticalScroll(Static(id="layers"))

    def on_mount(self) -> None:
        self.attempt(self._look)

    async def _look(self) -> None:
        reply = self.session.own_reply(self._message, same_weights=True)
        chosen = reply.logprobs[self._place]
        self.retitle(f"what each layer would have said in place of {token(chosen.text)}")
        waiting = self.set_interval(0.3, lambda: self.remark(self.session.engine.activity))
        try:
            query = Lens(reply.prompt_token_ids + reply.token_ids[: self._place], chosen.id)
            layers = await self.session.client.ask(query, list[LayerGuess])
        finally:
            waiting.stop()
        self.remark()
        header = plain(f"layer  {'the chosen token':<19}its likeliest", MUTED)
        self.query_one("#layers", Static).update(
            stack([header, *(_row(layer, chosen.id) for layer in reversed(layers))])
        )


def _row(layer: LayerGuess, chosen_id: int) -> Content:
    share = math.exp(layer.chosen_logprob)
    guesses = (
        plain(f"{math.exp(one.logprob):4.0%} ", MUTED)
        + plain(token(one.text), "bold $text-success" if one.id == chosen_id else "").truncate(
            12, ellipsis=True, pad=True
        )
        for one in layer.top[:3]
    )
    return plain(f"{layer.layer:>5}  ") + bar(share, 10) + plain(f" {share:6.1%}  ") + Content("").join(guesses)
