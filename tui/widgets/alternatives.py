"""The box that lists the tokens which the model could have written at one position."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from textual.content import Content

from tpuchat.tui.paint import MUTED, bar, fit, plain
from tpuchat.tui.probability import band, percent, percent_below
from tpuchat.tui.widgets.box import Box, marker
from tpuchat.tui.widgets.flow import label

_FIGURE_CELLS, _FEWEST_TEXT_CELLS = 8, 6


class Candidate(NamedTuple):
    text: str
    logprob: float
    remark: str = ""
    is_bound: bool = False  # Whether `logprob` is only an upper bound, because the real one was not recorded.


class CandidateList(Box):
    """Shows tokens with a bar and a figure for the probability of each. One row can be picked."""

    def __init__(self, title: str = "", remark_cells: int = 0) -> None:
        super().__init__(title)
        self.picked: int | None = None
        self._candidates: Sequence[Candidate] = ()
        self._remark_cells = remark_cells
        self._reveals = True

    def show(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self.redraw()

    def pick(self, index: int | None, reveal: bool = True) -> None:
        self.picked, self._reveals = index, reveal
        self.refresh()
        if reveal and index is not None:
            self.call_after_refresh(self.reveal, index)

    def on_resize(self) -> None:
        self.pick(self.picked, self._reveals)

    def count_rows(self, width: int) -> int:
        return len(self._candidates)

    def row(self, y: int, width: int) -> Content:
        candidate = self._candidates[y]
        room = max(width - 2 - _FIGURE_CELLS - self._remark_cells, _FEWEST_TEXT_CELLS)  # The remark is cut first.
        # The bars start in the same place for every token, unless a long token needs some of their room.
        longest = max(cell_len(label(other.text)) for other in self._candidates)
        text_cells = min(max(longest + 1, min(room // 2, 15)), max(room - 4, room * 2 // 3))
        figure = (percent_below if candidate.is_bound else percent)(candidate.logprob)
        share = 0 if candidate.is_bound else math.exp(candidate.logprob)
        row = Content.assemble(
            marker(y == self.picked),
            fit(plain(label(candidate.text)), text_cells - 1),
            " ",
            bar(share, max(room - text_cells, 0), band(candidate.logprob).ink),
            plain(f" {figure:>6} "),
            plain(candidate.remark.rjust(self._remark_cells), MUTED),
        )
        return self.highlighted(row, width) if y == self.picked else row

    def item_at(self, x: int, y: int) -> int:
        return y
