"""The box that shows a table with a cursor on one of its rows."""

from collections.abc import Mapping, Sequence

from textual.binding import Binding
from textual.content import Content

from tpuchat.tui.paint import MUTED, fit, plain
from tpuchat.tui.widgets.box import Box, marker

_GAP, _MARKER_CELLS, _FEWEST_TEXT_CELLS = 2, 2, 8


def row_bindings(noun: str) -> list[Binding]:
    """Return the keys that move through a table of these things, for a parent that has `action_step`."""
    steps = {"down": 1, "pageup": -10, "pagedown": 10, "home": -9999, "end": 9999}
    hidden = (Binding(key, f"step({by})", show=False) for key, by in steps.items())
    return [Binding("up", "step(-1)", noun, key_display="↑↓"), *hidden]


class TableBox(Box):
    """Shows rows of cells under headings that do not scroll. Text is shortened to fit, and figures never are."""

    def __init__(self, title: str, text_columns: Sequence[int]) -> None:
        """The other columns hold figures, which are aligned to the right."""
        super().__init__(title)
        self.picked: int | None = None
        self._reveals = True
        self._text_columns = text_columns
        self._rows: list[list[Content]] = []
        self._row_styles: Mapping[int, str] = {}
        self._full_widths: list[int] = []

    def show(self, rows: Sequence[Sequence[Content | str]], styles: Mapping[int, str] | None = None) -> None:
        """The first row has the headings. `styles` is by the index of a row among the others, as `picked` is."""
        self._rows = [[plain(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
        self._row_styles = styles or {}
        self._full_widths = [max(cell.cell_length for cell in column) for column in zip(*self._rows, strict=True)]
        self.show_note("")

    def pick(self, index: int | None, reveal: bool = True) -> None:
        self.picked = None if index is None or len(self._rows) < 2 else max(min(index, len(self._rows) - 2), 0)
        self._reveals = reveal
        self.refresh()
        if reveal and self.picked is not None:
            self.call_after_refresh(self.reveal, self.picked, 2)  # The headings cover the first row in view.

    def on_resize(self) -> None:
        self.pick(self.picked, self._reveals)

    def count_rows(self, width: int) -> int:
        return len(self._rows)

    def row(self, y: int, width: int) -> Content:
        if y == self.scroll_offset.y:
            return marker(False) + self._aligned(self._rows[0], width).stylize(MUTED)
        is_picked = y - 1 == self.picked
        row = marker(is_picked) + self._aligned(self._rows[y], width).stylize(self._row_styles.get(y - 1, ""))
        return self.highlighted(row, width) if is_picked else row

    def item_at(self, x: int, y: int) -> int | None:
        return None if y == self.scroll_offset.y else y - 1

    def _aligned(self, cells: Sequence[Content], width: int) -> Content:
        parts = (
            _shortened(cell, size) if column in self._text_columns else cell.pad_left(max(size - cell.cell_length, 0))
            for column, (cell, size) in enumerate(zip(cells, self._widths(width), strict=False))
        )
        return Content(" " * _GAP).join(parts)

    def _widths(self, width: int) -> list[int]:
        """Shorten the widest text until the row fits. If that is not enough, leave out columns from the right."""
        widths = [min(full, width) for full in self._full_widths]
        while _MARKER_CELLS + sum(widths) + _GAP * (len(widths) - 1) > width and len(widths) > 1:
            long = [at for at, size in enumerate(widths) if at in self._text_columns and size > _FEWEST_TEXT_CELLS]
            if long:
                widths[max(long, key=widths.__getitem__)] -= 1
            else:
                widths.pop()
        return widths


def _shortened(text: Content, width: int) -> Content:
    """Cut out the middle, since names such as checkpoint-100 and checkpoint-200 differ only at their ends."""
    if len(text) > width:
        head = (width - 1) // 2
        text = text[:head] + "…" + text[len(text) - (width - 1 - head) :]
    return fit(text, width)
