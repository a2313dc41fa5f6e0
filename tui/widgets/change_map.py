"""The heat map of a diff, with a cursor."""

from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Region
from textual.message import Message

from tpuchat.session import change_map
from tpuchat.session.change_map import LEVELS, Block, Cell, ChangeMap, Row
from tpuchat.tui.paint import MUTED, clickable, plain
from tpuchat.tui.widgets.lines import Lines

_CURSOR = "◆"  # In place of a bar, which in reverse would read as another height.
_HEAT = (*["$text-primary"] * 2, *["$text-secondary"] * 2, *["$text-warning"] * 2, "$text-error")
_STYLES = dict(zip(LEVELS, _HEAT, strict=True)) | {
    change_map.UNCHANGED: MUTED,
    change_map.NON_FINITE: "bold $text-error on $error 30%",
    change_map.ADDED: "bold $text-success",
    change_map.REMOVED: "bold $text-error",
    change_map.RESHAPED: "bold $text-accent",
    change_map.FROM_ZERO: "bold $text-accent",
}


def coloured(symbols: str) -> Content:
    return Content.assemble(*(plain(symbol, _STYLES.get(symbol, "")) for symbol in symbols))


class ChangeMapView(Lines, can_focus=True):
    """Draws a row for each module and a column for each layer. A taller bar and a warmer colour mean more change."""

    ALLOW_SELECT = False
    BINDINGS = [
        Binding("left", "move(0, -1)", "Move", key_display="←↑↓→"),
        Binding("right", "move(0, 1)", show=False),
        Binding("up", "move(-1, 0)", show=False),
        Binding("down", "move(1, 0)", show=False),
        Binding("home", "move(0, -9999)", show=False),
        Binding("end", "move(0, 9999)", show=False),
        Binding("n", "rank(1)", "Next largest"),
        Binding("p", "rank(-1)", "Previous"),
    ]

    class Moved(Message):
        """The cursor is on another cell."""

    def __init__(self) -> None:
        super().__init__()
        self.cursor: Cell | None = None
        self._map: ChangeMap | None = None
        self._ranked: list[Cell] = []
        self._rows: list[tuple[int, Row]] = []  # As they were last laid out, each with the number of its line.

    def show(self, shown: ChangeMap) -> None:
        self._map, self._ranked = shown, shown.ranked()
        self.select((self._ranked or shown.cells)[0])

    def select(self, cell: Cell) -> None:
        self.cursor = cell
        self.redraw()
        self.post_message(self.Moved())
        self.call_after_refresh(self._scroll_to_cursor)

    def on_resize(self) -> None:
        self.call_after_refresh(self._scroll_to_cursor)

    def action_move(self, down: int, right: int) -> None:
        """Go to the nearest cell in that direction. A row may have gaps, where layers lack its module."""
        if not (place := self._place()):
            return
        row, column = place
        cells = self._rows[min(max(row + down, 0), len(self._rows) - 1)][1].cells
        filled = {index: cell for index, cell in enumerate(cells) if cell and (down or (index - column) * right > 0)}
        if filled:
            self.select(filled[min(filled, key=lambda index: abs(index - column - right))])

    def action_rank(self, by: int) -> None:
        if self._ranked:
            index = self._ranked.index(self.cursor) + by if self.cursor in self._ranked else 0
            self.select(self._ranked[index % len(self._ranked)])

    def action_pick(self, row: int, column: int) -> None:
        if cell := self._rows[row][1].cells[column]:
            self.select(cell)

    def lay_out(self, width: int) -> list[Content]:
        lines: list[Content] = []
        self._rows = []
        for block in self._map.blocks(width) if self._map else []:
            if block.layers:
                lines += [Content("")] * bool(lines) + [plain(block.header, MUTED)]
            for row in block.rows:
                lines.append(self._draw(block, row, len(self._rows)))
                if any(row.cells):
                    self._rows.append((len(lines) - 1, row))
        return lines

    def _draw(self, block: Block, row: Row, index: int) -> Content:
        assert self._map
        cells = []
        for column, cell in enumerate(row.cells):
            symbol = self._map.symbol(cell)
            drawn = block.fill(symbol)
            style = _STYLES.get(symbol, "")
            if cell is self.cursor:
                drawn, style = block.fill(_CURSOR if symbol in LEVELS else symbol), f"bold reverse {style}"
            content = plain(drawn).stylize(style, 0, max(block.cell_width - 1, 1))
            cells.append(clickable(content, f"pick({index}, {column})") if cell else content)
        label = plain(block.label(row.label), "bold $text-primary" if self.cursor in row.cells else "")
        return Content.assemble(label, *cells, plain(f" {row.total}", MUTED))

    def _place(self) -> tuple[int, int] | None:
        """Return the cursor's row and column, or None while there is no map."""
        self.lines(self.size.width)
        for index, (_, row) in enumerate(self._rows):
            if self.cursor in row.cells:
                return index, row.cells.index(self.cursor)
        return None

    def _scroll_to_cursor(self) -> None:
        if self.is_attached and (place := self._place()):
            scroll, line = self.query_ancestor(VerticalScroll), self.virtual_region.y + self._rows[place[0]][0]
            above = min(2, max(scroll.size.height - 1, 0))  # From the first row, that reaches the header and summary.
            scroll.scroll_to_region(Region(0, line - above, 1, above + 1), animate=False)
