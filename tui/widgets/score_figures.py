"""The figures above a scored text, and the words that say how they were taken."""

from rich.cells import cell_len
from textual.content import Content

from tpuchat.session import score_wording as wording
from tpuchat.session.scores import Score
from tpuchat.tui.paint import MUTED, fit, plain
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.wrapping import wrap_paragraphs

_GAP, _SHORTEST_NAME = 2, 8


class ScoreFigures(Lines):
    DEFAULT_CSS = "ScoreFigures { padding: 0 1; max-height: 50%; }"

    def __init__(self, score: Score) -> None:
        super().__init__()
        self._score = score

    def lay_out(self, width: int) -> list[Content]:
        score = self._score
        remarks = [
            *(plain(f"! {notice}", "$text-warning") for notice in score.notices_of_both_sides),
            plain(wording.describe_divergence(score)),
            plain(wording.describe_method(score), MUTED),
        ]
        return [*self._table(width), *wrap_paragraphs(filter(None, remarks), width)]

    def _table(self, width: int) -> list[Content]:
        rows = wording.figures_table(self._score)
        name_cells, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
        name_cells = min(name_cells, max(width - sum(widths) - _GAP * len(widths), _SHORTEST_NAME))
        lines = []
        for (name, *figures), style in zip(rows, (MUTED, "bold", ""), strict=False):
            aligned = "".join(figure.rjust(size + _GAP) for figure, size in zip(figures, widths, strict=True))
            lines.append((fit(plain(name), name_cells) + aligned).stylize(style))
        return lines
