"""The box that shows the logit lens: what each layer predicts in place of one token of a reply."""

import math
from collections.abc import Awaitable, Callable

from textual.content import Content

from tpuchat.protocol.queries import LayerGuess
from tpuchat.protocol.records import Alternative, Problem, TokenLogprobs
from tpuchat.session.follower import Follower
from tpuchat.text import plural
from tpuchat.tui.paint import LEVELS, MUTED, bar, fit, plain
from tpuchat.tui.probability import Shade, band, percent
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.flow import label

_LAYER_CELLS, _BAR_CELLS, _FIGURE_CELLS, _GUESS_CELLS = 4, 6, 9, 18
_PINNED_ROWS = 2
_NEGLIGIBLE = math.log(0.01)


class LensBox(Box):
    """Shows the layers from the last to the first, under a strip of them all that does not scroll."""

    def __init__(self, ask: Callable[[int], Awaitable[list[LayerGuess]]]) -> None:
        super().__init__("Logit lens")
        self._follower = Follower(ask, self._show_answer)
        self._token: TokenLogprobs | None = None
        self._layers: list[LayerGuess] = []
        self._depth = 0  # This outlasts `_layers`, so that the rows stay where they are while an answer is awaited.

    def on_mount(self) -> None:
        self.run_worker(self._follower.run)  # type: ignore[arg-type]

    def follow(self, index: int, token: TokenLogprobs) -> None:
        self._token = token
        self._follower.follow(index)
        self._show_answer()

    def stop(self) -> None:
        self._follower.follow(None)

    def redraw(self) -> None:
        hint = " · Shift+↑↓ scrolls" if _PINNED_ROWS + self._depth > self.size.height else ""
        self.border_subtitle = plain(plural(self._depth, "layer") + hint if self._depth else "")
        super().redraw()

    def count_rows(self, width: int) -> int:
        return _PINNED_ROWS + self._depth

    def row(self, y: int, width: int) -> Content:
        if y == self.scroll_offset.y:
            return self._strip(width) if self._layers else plain("Waiting for the engine…", MUTED)
        if y == self.scroll_offset.y + 1:
            name = label(self._token.text) if self._token else ""
            chosen_cells = _LAYER_CELLS + _BAR_CELLS + _FIGURE_CELLS - len("Layer ") - 1
            return Content.assemble(
                ("Layer ", MUTED),
                fit(plain(name, "bold"), chosen_cells),
                (" Top predictions" if width >= 36 else " Predicts", MUTED),
            )
        number = self._depth - 1 - (y - _PINNED_ROWS)
        start = plain(f"{number:>3} ", MUTED)
        return start + self._layer(self._layers[number], width) if self._layers else start

    def _show_answer(self) -> None:
        answer = self._follower.answer
        self._layers = answer if isinstance(answer, list) else []
        self._depth = len(self._layers) or self._depth
        self.show_note(f"✗ {answer}" if isinstance(answer, Problem) else "", "$text-error")

    def _strip(self, width: int) -> Content:
        """Draw the chosen token's probability from the first layer to the last, in one row however many there are."""
        first, last = "Layer 0 ", f" {self._depth - 1}"
        cells = max(width - len(first) - len(last), 1)
        marks = []
        for cell in range(cells):
            start = cell * self._depth // cells
            layers = self._layers[start : max((cell + 1) * self._depth // cells, start + 1)]
            logprob = max(layer.chosen_logprob for layer in layers)
            level = round(math.exp(logprob) * (len(LEVELS) - 1))
            marks.append((LEVELS[level], band(logprob).ink if level else MUTED))
        return Content.assemble((first, MUTED), *marks, (last, MUTED))

    def _layer(self, layer: LayerGuess, width: int) -> Content:
        """Draw the probability that a layer gives to the chosen token, and as many of its own predictions as fit."""
        room = width - _LAYER_CELLS - _BAR_CELLS - _FIGURE_CELLS
        guesses = layer.top[: max((room + 1) // _GUESS_CELLS, 1)]
        return Content.assemble(
            bar(math.exp(layer.chosen_logprob), _BAR_CELLS, band(layer.chosen_logprob).ink),
            plain(f" {percent(layer.chosen_logprob):>6}  ", "" if layer.chosen_logprob > _NEGLIGIBLE else MUTED),
            *(self._guess(guess, (room + 1) // len(guesses)) for guess in guesses),
        )

    def _guess(self, guess: Alternative, cells: int) -> Content:
        """Draw one prediction, tinted by its probability. The tint is green for the token that was chosen."""
        is_chosen = self._token is not None and guess.id == self._token.id
        style = self.style_of(_guess_shade(guess.logprob, is_chosen))
        figure = f" {percent(guess.logprob):>6}" if cells >= _GUESS_CELLS else ""
        return (fit(plain(label(guess.text)), cells - len(figure) - 1) + figure).stylize(style) + " "


def _guess_shade(logprob: float, is_chosen: bool) -> Shade:
    strength = round(24 * math.exp(logprob))
    if is_chosen:
        return Shade("", f"bold on $success {14 + strength}%", "bold underline $text-success")
    return Shade("", f"on $primary {4 + strength}%", "")
