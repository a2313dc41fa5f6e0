"""A plot of a few dozen points as plain text, for the commands and the app."""

import math
from collections.abc import Sequence

POINT, MISSING, CURSOR = "●", "×", "◆"
_LINE = "·"
_LOG_SCALE_FROM = 30  # Values that differ by more than this factor are plotted by their logarithm.


def plot(
    xs: Sequence[int], ys: Sequence[float | None], width: int, height: int, cursor: int | None = None
) -> list[str]:
    """Return `height` lines of `width` cells, the last two of which are the x axis. A y of None is marked on top.

    `cursor` is the index of a point that is to stand out.
    """
    known = [y for y in ys if y is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    is_log = is_logarithmic(ys)
    scale = math.log if is_log else float
    rows = max(height - 2, 2)
    labels = {0: number(high), rows - 1: number(low)}
    if rows > 2:
        share = 1 - (rows // 2) / (rows - 1)
        labels[rows // 2] = number(low * (high / low) ** share if is_log else low + (high - low) * share)
    if high == low:
        labels = {rows - 1: number(low)}
    margin = max(map(len, labels.values()))
    columns = max(width - margin - 2, 2)
    grid = [[" "] * columns for _ in range(rows)]

    places = [round(_share(x, min(xs), max(xs)) * (columns - 1)) for x in xs]
    heights = [None if y is None else (1 - _share(scale(y), scale(low), scale(high))) * (rows - 1) for y in ys]
    for left, right, start, end in zip(places, places[1:], heights, heights[1:], strict=False):
        if start is not None and end is not None:
            for column in range(left, right):
                grid[round(start + (end - start) * (column - left) / (right - left))][column] = _LINE
    for column, row in zip(places, heights, strict=True):
        grid[0 if row is None else round(row)][column] = MISSING if row is None else POINT
    if cursor is not None and (row := heights[cursor]) is not None:
        grid[round(row)][places[cursor]] = CURSOR

    lines = [f"{labels.get(row, '') if known else '':>{margin}} │{''.join(cells)}" for row, cells in enumerate(grid)]
    return [*lines, f"{'':>{margin}} └{'─' * columns}", " " * (margin + 2) + _x_labels(xs, places, columns)]


def is_logarithmic(ys: Sequence[float | None]) -> bool:
    known = [y for y in ys if y is not None]
    return bool(known) and min(known) > 0 and max(known) > _LOG_SCALE_FROM * min(known)


def number(value: float) -> str:
    """Format a value with about four significant digits."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.0


def _x_labels(xs: Sequence[int], places: list[int], columns: int) -> str:
    """Name evenly spaced points, as many as there is room for."""
    points, line = sorted(zip(xs, places, strict=True)), ""
    cells_each = max(len(str(x)) for x in xs) + 2
    step = max(math.ceil(cells_each * (len(points) - 1) / (columns - 1)), 1)
    for x, place in points[::step]:
        start = min(place, columns - len(str(x)))
        if not line or start > len(line) + 1:
            line = line.ljust(start) + str(x)
    return line
