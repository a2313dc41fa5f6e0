"""The box that sums up some tokens, and the figures that it shows for a reply."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from textual.content import Content

from tpuchat.protocol.records import TokenLogprobs
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, bar, fit, plain
from tpuchat.tui.probability import BANDS, Shade, band, percent
from tpuchat.tui.widgets.box import BLANK, Box


class StatsBox(Box):
    """Shows how many tokens there are of each shade, beside or above a few named figures."""

    DEFAULT_CSS = "StatsBox { height: auto; }"
    _TWO_COLUMNS_FROM = 64

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._counts: Sequence[tuple[Shade, int]] = ()
        self._total = 1
        self._figures: Sequence[tuple[str, str]] = ()

    def show(
        self, figures: Sequence[tuple[str, str]], counts: Sequence[tuple[Shade, int]] = (), total: int = 0
    ) -> None:
        self._counts, self._total, self._figures = counts, max(total, 1), figures
        self.redraw()

    def count_rows(self, width: int) -> int:
        sizes = (len(self._counts), len(self._figures))
        return max(sizes) if width >= self._TWO_COLUMNS_FROM else sum(sizes)

    def row(self, y: int, width: int) -> Content:
        if width < self._TWO_COLUMNS_FROM or not self._counts:
            return self._count(y, width) if y < len(self._counts) else self._figure(y - len(self._counts), width)
        half = min(width // 2, width - 40)
        return Content.assemble(self._count(y, half), "    ", self._figure(y, width - half - 4))

    def _count(self, y: int, width: int) -> Content:
        if y >= len(self._counts):
            return fit(BLANK, width)
        shade, count = self._counts[y]
        label_cells = max(len(shade.label) for shade, _ in self._counts) + 2
        count_cells = len(f"{self._total:,}") + 1
        return Content.assemble(
            plain(f" {shade.label} ", self.style_of(shade)),
            " " * (label_cells - len(shade.label) - 1),
            bar(count / self._total, max(width - label_cells - count_cells - 1, 0), shade.ink),
            f"{count:>{count_cells},}",
        )

    def _figure(self, y: int, width: int) -> Content:
        if y >= len(self._figures):
            return BLANK
        name, value = self._figures[y]
        name_cells = max(len(name) for name, _ in self._figures) + 2
        return Content.assemble((name.ljust(name_cells), MUTED), fit(plain(value), width - name_cells))


def band_counts(tokens: Sequence[TokenLogprobs]) -> list[tuple[Shade, int]]:
    counts = Counter(band(token.logprob) for token in tokens)
    return [(shade, counts[shade]) for shade in BANDS]


def figures_of(tokens: Sequence[TokenLogprobs]) -> list[tuple[str, str]]:
    """Return the figures that sum up a reply of at least one token, each with its name."""
    mean_logprob = fmean(token.logprob for token in tokens)
    perplexity = f"{math.exp(-mean_logprob):,.2f}" if mean_logprob > -math.log(1e9) else "over a billion"
    figures = [
        ("Perplexity", perplexity),
        ("Mean entropy", nats(fmean(token.entropy for token in tokens))),
        ("Least likely", percent(min(token.logprob for token in tokens))),
    ]
    if all(token.top for token in tokens):
        top_choices = sum(token.logprob >= token.top[0].logprob for token in tokens)
        figures.append(("Top choice", f"{top_choices:,} of {plural(len(tokens), 'token')}"))
    return figures


def nats(entropy: float) -> str:
    return f"{entropy:.2f} nats" if entropy >= 0.01 else "<0.01 nats"
