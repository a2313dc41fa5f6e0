"""The Summary tab of the Inspect screen."""

from collections import Counter
from collections.abc import Callable

from textual.content import Content

from tpuchat import text
from tpuchat.protocol.description import AdapterDescription, Description, Module
from tpuchat.session.wording import adapter_tensors, describe_adapter, describe_model
from tpuchat.tui.dashboard.overrides import short_name
from tpuchat.tui.paint import MUTED, bar, columns, fit, key_values, plain, section, side_by_side, spaced
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.wrapping import wrap_paragraphs, wrapped

_WIDTH_FOR_TWO_COLUMNS = 110
_GAP = 3
_MOST_BARS = 10
_LABEL_WIDTH = 26
_TENSOR_WIDTHS = (13, 6, 6)  # Of an adapter's shapes, dtypes and counts.


class ModelSummary(Lines):
    """Lists a model's facts, and draws how its stored values divide among its parts, its tensors and their dtypes."""

    _model: Description | None = None

    def show(self, model: Description) -> None:
        self._model = model
        self.redraw()

    def lay_out(self, width: int) -> list[Content]:
        if not (model := self._model):
            return []
        column = (width - _GAP) // 2 if width >= _WIDTH_FOR_TWO_COLUMNS else width
        facts = [part for line in key_values(describe_model(model)) for part in wrapped(line, column)]
        charts = spaced(
            _chart("Values by part", model, _part, column),
            _chart("Largest tensors, over all layers", model, _tensor, column),
            _chart("Values by dtype", model, lambda module: module.dtype, column),
        )
        adapter = _adapter(model.adapter, model.parameters, width) if model.adapter else []
        if adapter or column < width:
            facts.insert(0, section("Its base" if adapter else "Facts", "", column))
        if column == width:
            return spaced(adapter, facts, charts)
        return spaced(adapter, side_by_side([(facts, column), (charts, column)], _GAP))


def _adapter(adapter: AdapterDescription, base_parameters: int, width: int) -> list[Content]:
    rows = adapter_tensors(adapter)
    longest_name = max((len(name) for name, *_ in rows), default=0)
    widths = (min(longest_name + 2, width - sum(_TENSOR_WIDTHS)), *_TENSOR_WIDTHS)
    facts = wrap_paragraphs(key_values(describe_adapter(adapter, base_parameters)), width)
    return spaced(facts, [section("Its tensors", "", width), *(columns(row, widths) for row in rows)])


def _chart(title: str, model: Description, group_of: Callable[[Module], str], width: int) -> list[Content]:
    sizes: Counter[str] = Counter()
    for module in model.modules:
        if module.shape is not None:
            sizes[group_of(module)] += module.elements
    lines, total = [section(title, "", width)], model.stored_elements
    for name, size in sizes.most_common(_MOST_BARS):
        figures = plain(f"{text.count(size):>8}") + plain(f"{size / total:>7.1%}", MUTED)
        lines.append(fit(plain(name), _LABEL_WIDTH) + bar(size / total, width - _LABEL_WIDTH - len(figures)) + figures)
    return lines if sizes else []


def _tensor(module: Module) -> str:
    """Name a tensor within its layer, as in `mlp.up_proj`."""
    return short_name(module.path).removesuffix(".weight")


def _part(module: Module) -> str:
    """Name the block that holds a tensor, as in `mlp`. An expert counts towards the block that it is in."""
    return (module.path.partition("*.")[2] or module.path.removeprefix("model.")).partition(".")[0]
