"""The combinations of parallel styles that are known to give the same output as one rank. Any other is refused.

A style is *closed* if it takes a full input and returns a full output, as `colwise_gather_output` does. It is correct
by itself. A style is *open* if its input or output is sharded, as with `colwise` followed by `rowwise`. It is correct
only as part of a layout that also covers the neighbouring weights in its block.
"""

from dataclasses import dataclass, replace

from tpuchat.engine.sharding.inferred_styles import PROJECTIONS
from tpuchat.engine.sharding.model_spec import Kind, ModelSpec

Styles = dict[str, str]  # The parallel style for each pattern, as in a tp_plan.

WHOLE = ("replicate", "replicated_with_grad_allreduce")  # These keep the full weight on every rank.
CLOSED: dict[Kind, tuple[str, ...]] = {
    "linear": ("colwise_gather_output", "rowwise_split_input", "colwise_rep", "rowwise_rep"),
    "embedding": ("embedding_rowwise", "embedding_colwise"),
}
LOCAL_GROUPS = "local_kv_groups"
_CLOSING = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}


@dataclass(frozen=True)
class Layout:
    """One way to shard the weights of a block."""

    styles: Styles  # The open styles that it uses.
    reason: str = ""  # Why the planner chooses it over the model's default.
    obstacle: str = ""  # Why it cannot be used with this number of ranks. Empty if it can.
    is_inferred: bool = False  # Whether it is for a block that the model's own plan leaves out.


def is_closed(spec: ModelSpec, pattern: str, style: str) -> bool:
    return style in WHOLE or style in CLOSED.get(spec.kinds[pattern], ())


def closed_style(spec: ModelSpec, pattern: str, style: str) -> str:
    """Return the closed style that splits the weight along the same dimension, or else "replicate"."""
    kind = spec.kinds[pattern]
    if is_closed(spec, pattern, style):
        return style
    if kind == "embedding":
        return "embedding_rowwise"
    closing = _CLOSING.get(style.removeprefix("unit_").removeprefix("packed_"))
    return closing if closing and kind == "linear" else "replicate"


def block_of(spec: ModelSpec, pattern: str) -> str:
    """Return the block that contains `pattern`: an attention module, an MLP or a set of experts.

    Sharded activations pass between the weights of one block, but never leave it.
    """
    for candidate in (pattern, pattern.rpartition(".")[0]):
        if spec.kinds.get(candidate) == "experts":
            return candidate
    layer, star, inside = pattern.partition(".*.")
    if not star:
        return pattern
    if "." not in inside and spec.kinds[pattern] == "linear":  # A linear directly under the layer, such as fc1.
        return f"{layer}.*"
    return f"{layer}.*.{inside.partition('.')[0]}"


def open_styles(spec: ModelSpec, styles: Styles, block: str) -> Styles:
    """Return the entries of `styles` that are in `block` and have an open style."""
    return {
        pattern: style
        for pattern, style in styles.items()
        if not is_closed(spec, pattern, style) and block_of(spec, pattern) == block
    }


def layouts_for(spec: ModelSpec, block: str, ranks: int) -> list[Layout]:
    """Return the known layouts of a block, cheapest first. Using only closed styles is always valid too."""
    if styles := open_styles(spec, spec.default_rules, block):
        inside = (why for pattern, why in spec.unsplittable_blocks.items() if block_of(spec, pattern) == block)
        first = Layout(styles, obstacle=next(inside, "") or _uneven_packing(spec, styles, ranks))
    elif block in spec.inferred and not any(block_of(spec, pattern) == block for pattern in spec.default_rules):
        first = _inferred(spec, block, ranks)
    else:
        return []
    attention = (kinds for pattern, kinds in spec.attention.items() if block_of(spec, pattern) == block)
    counts = sorted({(heads.query, heads.kv) for kinds in attention for heads in kinds})
    if first.obstacle or not counts:
        return [first]
    uneven = [(query, kv) for query, kv in counts if query % ranks or kv % ranks]
    obstacle = "{} heads and {} KV heads do not divide among {} ranks".format(*uneven[0], ranks) if uneven else ""
    layouts = [replace(first, obstacle=obstacle)]
    if block in spec.groupable and first.styles == {f"{block}.{name}": style for name, style in PROJECTIONS.items()}:
        # With fewer KV heads than ranks, several ranks can each hold a copy of the same KV head.
        lines_up = all(query % ranks == 0 and ranks % kv == 0 for query, kv in uneven)
        shared = {f"{block}.k_proj": "unit_colwise", f"{block}.v_proj": "unit_colwise", block: LOCAL_GROUPS}
        reason = f"{obstacle}, so each rank holds the one KV head that its query heads use"
        layouts.append(Layout(first.styles | shared, reason, "" if lines_up else obstacle, first.is_inferred))
    return layouts


def _inferred(spec: ModelSpec, block: str, ranks: int) -> Layout:
    # Experts are each split across all ranks. Expert parallelism would send each token to its experts' ranks, which
    # makes shapes depend on the text and so causes recompiles.
    styles, inner_size = spec.inferred[block]
    reason = "The model's own plan leaves this whole on every rank"
    if spec.kinds[block] == "experts":
        reason = "Every expert is split across the ranks; the default plan replicates them all"
    return Layout(styles, reason, _uneven(inner_size, ranks), is_inferred=True)


def _uneven_packing(spec: ModelSpec, styles: Styles, ranks: int) -> str:
    """Return why a fused gate and up projection cannot be split evenly, or "" if it can."""
    for weight in spec.weights:
        style = styles.get(weight.pattern) or styles.get(weight.pattern.removesuffix(".weight"), "")
        if style.startswith("packed"):
            both_halves = weight.shape[-2 if style == "packed_colwise" else -1]
            if obstacle := _uneven(both_halves // 2, ranks):
                return obstacle
    return ""


def _uneven(inner_size: int, ranks: int) -> str:
    return f"an inner size of {inner_size} does not divide among {ranks} ranks" if inner_size % ranks else ""
