"""The box that plots one figure against another, such as loss against step."""

import re
from collections.abc import Sequence

from textual.content import Content

from tpuchat import plot
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.widgets.box import Box

_INKS = {plot.POINT: "$text-primary", plot.MISSING: "bold $text-error", plot.CURSOR: "bold $text-accent"}
_MARKS = re.compile(f"([{''.join(_INKS)}])")


class PlotBox(Box):
    """Fills its room with a plot, on which one point can be marked."""

    DEFAULT_CSS = "PlotBox { overflow: hidden hidden; }"

    def __init__(self, title: str, missing: str) -> None:
        """`missing` says what a point with no value stands for."""
        super().__init__(title)
        self._missing = missing
        self._points: Sequence[tuple[int, float | None]] = ()
        self._cursor: int | None = None
        self._lines: list[str] = []

    def show(self, points: Sequence[tuple[int, float | None]], cursor: int | None) -> None:
        """`cursor` is the index of the point to mark."""
        self._points, self._cursor = points, cursor
        ys = [y for _, y in points]
        remarks = {"log scale": plot.is_logarithmic(ys), f"{plot.MISSING} {self._missing}": None in ys}
        self.border_subtitle = plain(" · ".join(filter(remarks.get, remarks)))
        self.redraw()

    def redraw(self) -> None:
        xs, ys = [x for x, _ in self._points], [y for _, y in self._points]
        self._lines = plot.plot(xs, ys, self.row_width, self.size.height, self._cursor) if xs else []
        super().redraw()

    def count_rows(self, width: int) -> int:
        return len(self._lines)

    def row(self, y: int, width: int) -> Content:
        return Content.assemble(*((part, _INKS.get(part, MUTED)) for part in _MARKS.split(self._lines[y])))
