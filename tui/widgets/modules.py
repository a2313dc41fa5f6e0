"""A checkpoint's tensors as a tree with repeated layers folded, and the values of the loaded one's."""

import re
from itertools import islice
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Static

from tpuchat import text
from tpuchat.errors import Failure
from tpuchat.protocol.description import Description, Module
from tpuchat.protocol.queries import MeasureTensor, TensorStats
from tpuchat.tui.paint import MUTED, bar, columns, plain, sparkline, stack
from tpuchat.tui.screens.dialogs import AskText
from tpuchat.tui.widgets.picker import STEERING, FilterBox, Picker

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

MOST_ROWS = 400


class ModuleTree(Vertical):
    BINDINGS = [Binding("enter", "open", "Fold, or show values"), *STEERING]

    def __init__(self, page: "Page") -> None:
        super().__init__()
        self._page = page
        self._model: Description | None = None
        self._total = 1
        self._rows: list[Module] = []
        self._folded: set[str] = set()
        self._filter, self._list = FilterBox(placeholder="Filter by name", compact=True), Picker()
        self._detail = Static(classes="detail")

    def compose(self) -> ComposeResult:
        yield from (self._filter, self._list, self._detail)

    def show(self, model: Description) -> None:
        self._model, self._total = model, model.stored_elements
        self._draw(0)

    def on_input_changed(self) -> None:
        self._draw(0)

    def on_option_list_option_highlighted(self) -> None:
        if not (self._model and self._rows):
            return
        one = self._rows[self._list.highlighted or 0]
        about = f"{text.count(one.elements)} values" + (f" in {one.repeats} repeats" if one.repeats > 1 else "")
        if one.shape is not None:
            shard = f", {text.shape(one.shard_shape)} a chip" if one.shard_shape else ""
            about += f" · on {text.plural(self._model.tp_size, 'chip')}: {one.style or 'whole'}{shard}"
        self._detail.update(stack([plain(one.path, "bold"), about]))

    async def action_steer(self, action: str) -> None:
        await self._list.run_action(action)

    def action_open(self) -> None:
        if not self._rows:
            return
        one = self._rows[place := self._list.highlighted or 0]
        if one.shape is None:
            self._folded ^= {one.path}
            self._draw(place)
        else:
            self._page.attempt(lambda: self._measure(one), group="measure")

    async def _measure(self, one: Module) -> None:
        session = self._page.session
        if not (self._model and (loaded := session.engine.loaded) and loaded.setup.model == self._model.model):
            raise Failure("Values are read from the loaded model, and this is another.", "Load it with /model.")
        name = await self.app.push_screen_wait(AskText("Which one?", one.first)) if one.repeats > 1 else one.first
        if name:
            self._page.remark("Measuring…")
            self._detail.update(_statistics(name, await session.client.ask(MeasureTensor(name), TensorStats)))
            self._page.remark()

    def _draw(self, place: int) -> None:
        if not self._model:
            return
        wanted = re.sub(r"\.\d+(?=\.|$)", ".*", self._filter.value.strip().lower())
        closed = tuple(f"{path}." for path in self._folded)
        modules = self._model.modules
        if wanted:
            shown = (one for one in modules if one.shape is not None and wanted in one.path.lower())
        else:
            shown = (one for one in modules if not one.path.startswith(closed))
        self._rows = list(islice(shown, MOST_ROWS))
        self._list.set_options(self._row(one, flat=bool(wanted)) for one in self._rows)
        self._list.highlighted = place
        self.on_option_list_option_highlighted()
        self._page.remark(f"The first {MOST_ROWS} rows. Type to find others." if len(self._rows) == MOST_ROWS else "")

    def _row(self, one: Module, flat: bool) -> Content:
        wide = self.app.size.width >= 110
        widths = (min(self.app.size.width - (68 if wide else 47), 56), 12, 5, 13, *((23, 12) if wide else (14,)))
        mark = "  " if one.shape is not None else "▸ " if one.path in self._folded else "▾ "
        name = one.path[1 - widths[0] :] if flat else "  " * one.depth + mark + one.label.removesuffix(".weight")
        share = one.elements / self._total
        cells = (
            name + (f" ×{one.repeats}" if "*" in one.label and not flat else ""),
            text.shape(one.shape or []),
            one.dtype,
            bar(share, 5) + plain(f"{share:7.1%}"),
            one.style,
            text.shape(one.shard_shape or []) if one.style else "",
        )
        return columns(cells, widths)


def _statistics(name: str, stats: TensorStats) -> Content:
    figures = f"min {stats.min:.4g} · max {stats.max:.4g} · mean {stats.mean:.4g} · deviation {stats.deviation:.4g}"
    broken = plain(
        f"  {stats.nans:,} NaN, {stats.infinities:,} infinite",
        "bold $text-error" if stats.nans or stats.infinities else MUTED,
    )
    return stack(
        [
            plain(name, "bold"),
            figures,
            plain(sparkline(stats.histogram, len(stats.histogram)), "$text-primary") + broken,
        ]
    )
