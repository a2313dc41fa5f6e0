"""The box that charts the probability or the entropy of every token of a reply."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from textual.content import Content

from tpuchat.protocol.records import TokenLogprobs
from tpuchat.tui.paint import LEVELS, MUTED, fit, plain
from tpuchat.tui.probability import band
from tpuchat.tui.widgets.box import Box
from tpuchat.tui.widgets.flow import label

_HEIGHTS = f" {LEVELS}"  # From none to eight eighths of a cell.
_AXIS_CELLS = 5
_NAMED_FROM, _WIDEST_BAR = 4, 12


class Measure(NamedTuple):
    """What a chart shows about each token."""

    title: str
    value: Callable[[TokenLogprobs], float]
    ink: Callable[[TokenLogprobs], str]
    axis_format: str
    shows_lowest: bool  # Whether a bar for several tokens shows the lowest of them, rather than the highest.


PROBABILITY = Measure(
    "Probability of each token",
    value=lambda token: math.exp(token.logprob),
    ink=lambda token: band(token.logprob).ink,
    axis_format=".0%",
    shows_lowest=True,
)
ENTROPY = Measure(
    "Entropy in nats", lambda token: token.entropy, ink=lambda _: "$text-accent", axis_format="d", shows_lowest=False
)


class Chart(Box):
    """Draws a bar for each token. Where there are too many, a bar shows the most uncertain of several."""

    def __init__(self, measure: Measure) -> None:
        super().__init__(measure.title)
        self._measure = measure
        self._tokens: Sequence[TokenLogprobs] = ()
        self._values: list[float] = []
        self._top = 1
        self._cursor = 0
        self._bars: list[int] = []  # The index of the token that each bar shows.
        self._bar_cells = 1

    def show(self, tokens: Sequence[TokenLogprobs]) -> None:
        self._tokens, self._values = tokens, [self._measure.value(token) for token in tokens]
        self._top = max(math.ceil(max(self._values)), 1)
        self.redraw()

    def move_to(self, index: int) -> None:
        self._cursor = index
        self.refresh()

    def redraw(self) -> None:
        if total := len(self._tokens):
            room = self.row_width - _AXIS_CELLS
            count = min(total, room)
            choose, word = (min, "lowest") if self._measure.shows_lowest else (max, "highest")
            edges = (math.ceil(number * total / count) for number in range(count + 1))
            self._bars = [choose(range(start, end), key=self._values.__getitem__) for start, end in pairwise(edges)]
            self._bar_cells = min(room // count, _WIDEST_BAR)
            each = math.ceil(total / count)
            self.border_subtitle = plain(f"bars: the {word} of up to {each:,} tokens" if each > 1 else "")
        super().redraw()

    def count_rows(self, width: int) -> int:
        return self.size.height if self._tokens else 0

    def row(self, y: int, width: int) -> Content:
        height, cells = self.size.height - 1, self._bar_cells
        cursor_bar = self._cursor * len(self._bars) // len(self._tokens)
        if y == height:
            return self._cursor_row(cursor_bar, width).pad_left(_AXIS_CELLS)
        tick = format(0 if y else self._top, self._measure.axis_format) if y in (0, height - 1) else ""
        parts = [(f"{tick:>4} ", MUTED)]
        for number, index in enumerate(self._bars):
            eighths = max(round(self._values[index] / self._top * height * 8), 1) - (height - 1 - y) * 8
            block = _HEIGHTS[min(max(eighths, 0), 8)]
            ink = "$text" if number == cursor_bar else self._measure.ink(self._tokens[index])
            parts.append((block if cells == 1 else block * (cells - 1) + " ", ink))
        return Content.assemble(*parts)

    def item_at(self, x: int, y: int) -> int | None:
        number = (x - _AXIS_CELLS) // self._bar_cells
        return self._bars[number] if 0 <= number < len(self._bars) else None

    def _cursor_row(self, cursor_bar: int, width: int) -> Content:
        """Name the tokens under their bars if those are wide enough, or else point at the cursor's bar."""
        if self._bar_cells > _NAMED_FROM:
            styles = ("bold reverse" if index == self._cursor else MUTED for index in self._bars)
            names = (plain(label(token.text), style) for token, style in zip(self._tokens, styles, strict=True))
            return Content.assemble(*(fit(name, self._bar_cells - 1) + " " for name in names))
        line = plain("╌" * (width - _AXIS_CELLS), MUTED)
        if not 0 <= cursor_bar < len(self._bars):
            return line
        x = cursor_bar * self._bar_cells + max(self._bar_cells - 2, 0) // 2
        return Content.assemble(line[:x], ("▲", "bold"), line[x + 1 :])
