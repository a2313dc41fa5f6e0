"""Draws a table as a grid, or as a list of records if the grid would not fit."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

from textual.content import Content

from tpuchat.tui.markdown import inline
from tpuchat.tui.paint import MUTED, plain
from tpuchat.tui.wrapping import NARROWEST, wrapped

_PIPE = re.compile(r"(?<!\\)\|")
_DIVIDER = plain(" │ ", MUTED)
_NARROWEST_COLUMN = 6  # A column that is squeezed further cannot be read.
_LONGEST_LABEL = 30
_LONGEST_CACHED_CELL = 200
_BLANK = Content("")

_styled_short_cell = lru_cache(maxsize=1024)(inline.styled)  # A growing table is drawn again at each update.


class Table:
    """One table, or the part of a long one that is in one piece."""

    def __init__(self, source: str, earlier_widths: Sequence[int] = ()) -> None:
        """`source` begins with the header. `earlier_widths` are the `widths` of the part before this one, if any."""
        header, delimiters, *rows = source.split("\n")
        self._right_aligned = [cell.endswith(":") and not cell.startswith(":") for cell in _cells(delimiters)]
        count = len(self._right_aligned)
        self._header = [_styled(cell).stylize("bold") for cell in _cells(header, count)]
        self._rows = [[_styled(cell) for cell in _cells(row, count)] for row in rows]
        self._shows_header = not earlier_widths
        widths = [max(cell.cell_length for cell in column) for column in zip(self._header, *self._rows, strict=True)]
        self.widths = tuple(max(1, *pair) for pair in zip_longest(widths, earlier_widths[:count], fillvalue=0))

    def lines(self, width: int) -> Iterator[Content]:
        room = width - _DIVIDER.cell_length * (len(self.widths) - 1)
        for widest in range(width, max(min(_NARROWEST_COLUMN, width), NARROWEST) - 1, -1):
            if sum(widths := [min(wanted, widest) for wanted in self.widths]) <= room:
                return self._grid(widths)
        return self._records(width)

    def _grid(self, widths: list[int]) -> Iterator[Content]:
        if self._shows_header:
            yield from self._row(self._header, widths)
            yield plain("─┼─".join("─" * width for width in widths), MUTED)
        for row in self._rows:
            yield from self._row(row, widths)

    def _row(self, cells: list[Content], widths: list[int]) -> Iterator[Content]:
        for parts in zip_longest(*map(wrapped, cells, widths), fillvalue=_BLANK):
            yield _DIVIDER.join(
                (part.pad_left if right else part.pad_right)(width - part.cell_length)
                for part, width, right in zip(parts, widths, self._right_aligned, strict=True)
            )

    def _records(self, width: int) -> Iterator[Content]:
        """Draw the header, and then each row with a labelled line for each of its cells."""
        if self._shows_header:
            yield from wrapped(_DIVIDER.join(self._header), width)
        labels = [label.truncate(_LONGEST_LABEL, ellipsis=True) for label in self._header]
        for row in self._rows:
            yield plain("─" * width, MUTED)
            for label, cell in zip(labels, row, strict=True):
                if cell:
                    yield from wrapped(label + plain(": ", MUTED) + cell if label else cell, width)


def _styled(cell: str) -> Content:
    return _styled_short_cell(cell) if len(cell) <= _LONGEST_CACHED_CELL else inline.styled(cell)


def _cells(row: str, count: int | None = None) -> list[str]:
    """Split a row into `count` cells. Markdown would drop the cells beyond that, so they are joined up instead."""
    parts = _PIPE.split(row.strip())
    parts = parts[0 if parts[0] else 1 : None if parts[-1] else -1]
    count = count or len(parts)
    cells: list[str] = []
    for index, part in enumerate(parts):
        has_too_many = len(cells) + len(parts) - index > count
        is_inside_code = bool(cells) and cells[-1].count("`") % 2 == 1  # As in `int | None`.
        if len(cells) == count or (has_too_many and is_inside_code):
            cells[-1] += f"|{part}"
        else:
            cells.append(part)
    return [cell.strip().replace("\\|", "|") for cell in cells] + [""] * (count - len(cells))
