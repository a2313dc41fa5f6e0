"""The Modules tab of the Inspect screen."""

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
from tpuchat.tui.widgets.picker import LIST_BINDINGS, FilterBox, Picker

if TYPE_CHECKING:
    from tpuchat.tui.screens.page import Page

MAX_ROWS = 400


class ModuleTree(Vertical):
    """Shows a checkpoint's tensors as a tree with repeated layers merged. Enter shows a loaded tensor's statistics."""

    BINDINGS = [Binding("enter", "open", "Fold, or show values"), *LIST_BINDINGS]

    def __init__(self, page: "Page") -> None:
        super().__init__()
        self._page = page
        self._model: Description | None = None
        self._total = 1
        self._rows: list[Module] = []
        self._folded: set[str] = set()
        self._drawn_widths: tuple[int, ...] = ()
        self._filter, self._list = FilterBox(placeholder="Filter by name", compact=True), Picker()
        self._titles, self._detail = Static(classes="column-titles"), Static(classes="detail")

    def compose(self) -> ComposeResult:
        yield from (self._filter, self._titles, self._list, self._detail)

    def show(self, model: Description) -> None:
        self._model, self._total = model, model.stored_elements
        self._draw(0)

    def on_resize(self) -> None:
        if (
            self._widths != self._drawn_widths
        ):  # The height changes when a tensor's values are shown, and they must stay.
            self._draw(self._list.highlighted or 0)

    def on_input_changed(self) -> None:
        self._draw(0)

    def on_option_list_option_highlighted(self) -> None:
        if not (self._model and self._rows):
            return
        module = self._rows[self._list.highlighted or 0]
        summary = f"{text.count(module.elements)} values" + (
            f" in {module.repeats} repeats" if module.repeats > 1 else ""
        )
        if module.shape is not None:
            shard = f", {text.shape(module.shard_shape)} per chip" if module.shard_shape else ""
            summary += f" · on {text.plural(self._model.tp_size, 'chip')}: {module.style or 'replicated'}{shard}"
        self._detail.update(stack([plain(module.path, "bold"), summary]))

    async def action_move_in_list(self, action: str) -> None:
        await self._list.run_action(action)

    def action_open(self) -> None:
        if not self._rows:
            return
        module = self._rows[index := self._list.highlighted or 0]
        if module.shape is None:
            self._folded ^= {module.path}
            self._draw(index)
        else:
            self._page.run_in_background(lambda: self._measure(module), group="measure")

    async def _measure(self, module: Module) -> None:
        session = self._page.session
        if not (self._model and (loaded := session.engine.loaded) and loaded.setup.model == self._model.model):
            raise Failure("Values can be read only from the loaded model.", "Load it with /model.")
        name = (
            await self.app.push_screen_wait(AskText("Which tensor?", module.first))
            if module.repeats > 1
            else module.first
        )
        if name:
            self._page.show_status("Measuring…")
            self._detail.update(_statistics(name, await session.client.ask(MeasureTensor(name), TensorStats)))
            self._page.show_status()

    def _draw(self, index: int) -> None:
        if not self._model:
            return
        # Rows have `*` in place of layer numbers, so a filter such as "layers.3" must too.
        wanted = re.sub(r"\.\d+(?=\.|$)", ".*", self._filter.value.strip().lower())
        closed = tuple(f"{path}." for path in self._folded)
        modules = self._model.modules
        if wanted:
            shown = (module for module in modules if module.shape is not None and wanted in module.path.lower())
        else:
            shown = (module for module in modules if not module.path.startswith(closed))
        self._rows, self._drawn_widths = list(islice(shown, MAX_ROWS)), self._widths
        on_chips = f"On {text.plural(self._model.tp_size, 'chip')}"
        self._titles.update(
            columns(("Module", "Shape", "Type", "Share", on_chips, "Per chip"), self._widths).stylize(MUTED)
        )
        self._list.set_options(self._row(module, flat=bool(wanted)) for module in self._rows)
        self._list.highlighted = index
        self.on_option_list_option_highlighted()
        self._page.show_status(
            f"Showing the first {MAX_ROWS} rows. Type to find others." if len(self._rows) == MAX_ROWS else ""
        )

    @property
    def _widths(self) -> tuple[int, ...]:
        wide = self.app.size.width >= 110
        return (
            min(max(self.app.size.width - (68 if wide else 47), 16), 56),
            12,
            5,
            13,
            *((23, 12) if wide else (14,)),
        )

    def _row(self, module: Module, flat: bool) -> Content:
        widths = self._widths
        fold_mark = "▸ " if module.path in self._folded else "▾ "
        mark = fold_mark if module.shape is None else "  "
        name = (
            module.path[1 - widths[0] :] if flat else "  " * module.depth + mark + module.label.removesuffix(".weight")
        )
        share = module.elements / self._total
        cells = (
            name + (f" ×{module.repeats}" if "*" in module.label and not flat else ""),
            text.shape(module.shape or []),
            module.dtype,
            bar(share, 5) + plain(f"{share:7.1%}"),
            module.style,
            text.shape(module.shard_shape or []) if module.style else "",
        )
        return columns(cells, widths)


def _statistics(name: str, stats: TensorStats) -> Content:
    figures = f"min {stats.min:.4g} · max {stats.max:.4g} · mean {stats.mean:.4g} · deviation {stats.deviation:.4g}"
    non_finite = plain(
        f"  {stats.nans:,} NaN, {stats.infinities:,} infinite",
        "bold $text-error" if stats.nans or stats.infinities else MUTED,
    )
    return stack(
        [
            plain(name, "bold"),
            figures,
            plain(sparkline(stats.histogram, len(stats.histogram)), "$text-primary") + non_finite,
        ]
    )
