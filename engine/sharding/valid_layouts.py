"""The sharded forms that are proven to give one rank's output. Any other combination of styles is refused.

A closed style takes whole input and gives whole output, so it is right by itself. An open one leaves a shard for a
neighbour to finish, so it is right only as part of a form that covers the neighbour too.
"""

from dataclasses import dataclass

from tpuchat.engine.sharding.model_spec import Kind, ModelSpec

Styles = dict[str, str]

WHOLE = ("replicate", "replicated_with_grad_allreduce")
CLOSED: dict[Kind, tuple[str, ...]] = {
    "linear": ("colwise_gather_output", "rowwise_split_input", "colwise_rep", "rowwise_rep"),
    "embedding": ("embedding_rowwise", "embedding_colwise"),
}
LOCAL_GROUPS = "local_kv_groups"
_CLOSING = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}
_PROJECTIONS = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}


@dataclass(frozen=True)
class Layout:
    styles: Styles  # Its open styles.
    reason: str = ""  # Why the planner takes it over the default.
    obstacle: str = ""  # Why it is wrong at this size.


def is_closed(spec: ModelSpec, pattern: str, style: str) -> bool:
    return style in WHOLE or style in CLOSED.get(spec.kinds[pattern], ())


def closed_style(spec: ModelSpec, pattern: str, style: str) -> str:
    """The closed style that splits the weight the same way, if there is one."""
    kind = spec.kinds[pattern]
    if is_closed(spec, pattern, style):
        return style
    if kind == "embedding":
        return "embedding_rowwise"
    closing = _CLOSING.get(style.removeprefix("unit_").removeprefix("packed_"))
    return closing if closing and kind == "linear" else "replicate"


def block_of(spec: ModelSpec, pattern: str) -> str:
    """The module within which shards pass from one weight to the next: an attention, an MLP, a set of experts."""
    for candidate in (pattern, pattern.rpartition(".")[0]):
        if spec.kinds.get(candidate) == "experts":
            return candidate
    layer, star, inside = pattern.partition(".*.")
    if not star:
        return pattern
    if "." not in inside and spec.kinds[pattern] == "linear":
        return f"{layer}.*"
    return f"{layer}.*.{inside.partition('.')[0]}"


def open_styles(spec: ModelSpec, styles: Styles, block: str) -> Styles:
    return {
        pattern: style
        for pattern, style in styles.items()
        if not is_closed(spec, pattern, style) and block_of(spec, pattern) == block
    }


def is_attention(block: str) -> bool:
    return any(word in block.rpartition(".")[2] for word in ("attn", "attention"))


def layouts_for(spec: ModelSpec, block: str, ranks: int) -> list[Layout]:
    """The open forms of a block, cheapest first. Having no open style at all is always right too."""
    if spec.kinds[block] == "experts":
        return [_experts(spec, block, ranks)]
    default = open_styles(spec, spec.default_rules, block)
    if not default:
        return []
    if not is_attention(block):
        return [Layout(default, obstacle=_uneven_packing(spec, default, ranks))]
    counts = {(heads.query, heads.kv) for heads in spec.heads}
    uneven = [(query, kv) for query, kv in sorted(counts) if query % ranks or kv % ranks]
    obstacle = f"{uneven[0][0]} heads and {uneven[0][1]} KV heads do not divide among {ranks} ranks" if uneven else ""
    layouts = [Layout(default, obstacle=obstacle)]
    if block in spec.groupable and default == {f"{block}.{name}": style for name, style in _PROJECTIONS.items()}:
        lines_up = len(counts) == 1 and all(query % ranks == 0 and ranks % kv == 0 for query, kv in uneven)
        shared = {f"{block}.k_proj": "unit_colwise", f"{block}.v_proj": "unit_colwise", block: LOCAL_GROUPS}
        reason = f"{obstacle}, so each rank holds the one KV head that its query heads use"
        layouts.append(Layout(default | shared, reason, "" if lines_up else obstacle or "its layers' heads differ"))
    return layouts


def _experts(spec: ModelSpec, block: str, ranks: int) -> Layout:
    # Not expert parallelism: sending each token to its experts' rank makes shapes that depend on the text.
    styles = {f"{block}.gate_up_proj": "packed_colwise", f"{block}.down_proj": "rowwise", block: "moe_tp_experts"}
    reason = "Every expert is split across the ranks; the default plan leaves them all whole on each"
    return Layout(styles, reason, _uneven_packing(spec, styles, ranks))


def _uneven_packing(spec: ModelSpec, styles: Styles, ranks: int) -> str:
    for weight in spec.weights:
        style = styles.get(weight.pattern) or styles.get(weight.pattern.removesuffix(".weight"))
        if style == "packed_colwise" and weight.shape[-2] % (2 * ranks):
            return f"an inner size of {weight.shape[-2] // 2} does not divide among {ranks} ranks"
    return ""
