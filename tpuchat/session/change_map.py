"""Arranges the tensors of a diff as a map of modules by layers, which `tpuchat diff` and the app both draw."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tpuchat.protocol.diff import Diff, TensorChange, combined_change

LEVELS = "▁▂▃▄▅▆▇"  # Without the full block, so that rows do not run together.
UNCHANGED, NON_FINITE, ADDED, REMOVED, RESHAPED, FROM_ZERO = "·!+-?^"
_MEANINGS = {
    UNCHANGED: "unchanged",
    NON_FINITE: "NaN or infinite",
    ADDED: "added",
    REMOVED: "removed",
    RESHAPED: "another shape",
    FROM_ZERO: "was all zeros",
}
_IN_A_LAYER = re.compile(r"(.*?)\.(\d+)(?:\.(.+))?")
_WIDEST_LABEL = 30
_WIDEST_CELL = 4
_TOTAL_WIDTH = 9
_WIDEST_SCALE = 1e4  # One tensor that barely moved must not push all the others to the top of the scale.


@dataclass(eq=False)
class Cell:
    """One module of one layer. It holds several tensors where a layer has experts."""

    name: str
    changes: list[TensorChange] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @cached_property
    def relative_change(self) -> float | None:
        return combined_change(self.changes)

    @cached_property
    def mark(self) -> str:
        """The symbol for a cell that has no place on the scale, or "" if it has one."""
        if not all(change.is_finite for change in self.changes):
            return NON_FINITE
        if not self.changes:
            return ADDED if self.added else REMOVED
        if any(change.difference_norm is None for change in self.changes):
            return RESHAPED
        if self.relative_change is None:
            return FROM_ZERO
        if self.relative_change:
            return ""
        if self.removed or any(change.after_shape < change.before_shape for change in self.changes):
            return REMOVED
        return ADDED if self.added or any(change.is_changed for change in self.changes) else UNCHANGED


@dataclass
class Row:
    label: str
    cells: list[Cell | None]  # None where a layer lacks the module.
    total: str  # The change over all of the module's layers, in words.


@dataclass
class Block:
    """As many layers of one stack as fit side by side. The tensors outside any layer make a block with no layers."""

    title: str
    layers: list[int]
    rows: list[Row]
    label_width: int
    cell_width: int

    @property
    def header(self) -> str:
        """The title, and the numbers of as many layers as there is room for."""
        room = len(str(max(self.layers, default=0))) + 1
        step = next(step for step in (1, 2, 5, 10, 100) if step * self.cell_width >= room)
        numbers = "".join(str(layer).ljust(step * self.cell_width) for layer in self.layers[::step])
        return (self.label(self.title) + numbers).rstrip()

    def label(self, name: str) -> str:
        """Pad a name to the label's width, or cut off its start, since the end is what tells modules apart."""
        return (name if len(name) < self.label_width else "…" + name[2 - self.label_width :]).ljust(self.label_width)

    def fill(self, symbol: str) -> str:
        """Return a cell's text. Wide cells have a gap between them."""
        return (symbol * (1 if symbol not in LEVELS else max(self.cell_width - 1, 1))).ljust(self.cell_width)


class ChangeMap:
    def __init__(self, diff: Diff) -> None:
        self._stacks: dict[str, dict[str, dict[int, Cell]]] = {}  # By stack, module and layer.
        self._outside: dict[str, dict[int, Cell]] = {}
        for change in diff.tensors:
            self._cell_for(change.name).changes.append(change)
        for name in diff.added:
            self._cell_for(name).added.append(name)
        for name in diff.removed:
            self._cell_for(name).removed.append(name)
        modules = (row for stack in (*self._stacks.values(), self._outside) for row in stack.values())
        self.cells = [cell for row in modules for cell in row.values()]
        sizes = [cell.relative_change for cell in self.cells if cell.relative_change and not cell.mark]
        self._highest = max(sizes, default=0.0)
        self._lowest = min(max(min(sizes, default=0.0), self._highest / _WIDEST_SCALE), self._highest / 2)

    def symbol(self, cell: Cell | None) -> str:
        """Return the cell's mark, or else its level on a logarithmic scale."""
        if cell is None:
            return " "
        if cell.mark or not cell.relative_change:
            return cell.mark
        share = math.log(max(cell.relative_change / self._lowest, 1)) / math.log(self._highest / self._lowest)
        return LEVELS[round(share * (len(LEVELS) - 1))]

    def legend(self) -> list[tuple[str, str]]:
        """Return the symbols that are on the map, each with its meaning."""
        marks = {cell.mark for cell in self.cells}
        scale = [(LEVELS, f"{percent(self._lowest)} to {percent(self._highest)}, log scale")] if self._highest else []
        return scale + [(mark, meaning) for mark, meaning in _MEANINGS.items() if mark in marks]

    def ranked(self) -> list[Cell]:
        """Return the cells that changed: first those with NaNs, then by the size of the change, and then the rest."""
        changed = (cell for cell in self.cells if cell.mark != UNCHANGED)
        return sorted(changed, key=lambda cell: (cell.mark != NON_FINITE, -(cell.relative_change or 0)))

    def blocks(self, width: int) -> list[Block]:
        """Lay the map out. A stack with more layers than fit in the width goes on in further blocks."""
        labels = [*self._stacks, *self._outside, *(label for stack in self._stacks.values() for label in stack)]
        label_width = min(max(map(len, labels), default=0), _WIDEST_LABEL, max(width // 3, 8)) + 1
        room = max(width - label_width - _TOTAL_WIDTH, 1)
        blocks = [block for title in self._stacks for block in self._blocks_of(title, label_width, room)]
        rows = [Row(label, [*cells.values()], _total(cells)) for label, cells in self._outside.items()]
        cell_width = blocks[0].cell_width if blocks else 2
        return blocks + ([Block("", [], rows, label_width, cell_width)] if rows else [])

    def _blocks_of(self, title: str, label_width: int, room: int) -> Iterator[Block]:
        modules = self._stacks[title]
        layers = sorted({layer for cells in modules.values() for layer in cells})
        per_block = math.ceil(len(layers) / math.ceil(len(layers) / room))
        for start in range(0, len(layers), per_block):
            shown, is_last = layers[start : start + per_block], start + per_block >= len(layers)
            rows = [
                Row(label, [cells.get(layer) for layer in shown], _total(cells) if is_last else "")
                for label, cells in modules.items()
            ]
            yield Block(title, shown, rows, label_width, min(room // per_block, _WIDEST_CELL))

    def _cell_for(self, name: str) -> Cell:
        if not (match := _IN_A_LAYER.fullmatch(name)):
            return self._outside.setdefault(_short(name), {}).setdefault(0, Cell(name))
        stack, layer, module = match[1], int(match[2]), re.sub(r"\.\d+(?=\.|$)", ".*", match[3] or "")
        cells = self._stacks.setdefault(_short(stack), {}).setdefault(_short(module), {})
        return cells.setdefault(layer, Cell(f"{stack}.{layer}.{module}".rstrip(".")))


def percent(relative_change: float) -> str:
    """Format a relative change as a percentage with three significant digits, or fewer where it is tiny."""
    value = 100 * relative_change
    if value >= 1e5 or 0 < value < 0.001:
        return f"{value:.0e}%"
    return f"{value:.0f}%" if value >= 100 else f"{value:.{3 if value >= 0.1 else 2}g}%"


def _short(name: str) -> str:
    return re.sub(r"^(model|transformer)\.|\.weight$", "", name)


def _total(cells: dict[int, Cell]) -> str:
    changes = [change for cell in cells.values() for change in cell.changes]
    if not all(change.is_finite for change in changes):
        return "NaN"
    return "" if (total := combined_change(changes)) is None else percent(total)
