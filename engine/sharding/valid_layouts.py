"""The sharded forms that are proven to give one rank's output. Any other combination of styles is refused.

A closed style takes whole input and gives whole output, so it is right by itself. An open one leaves a shard for a
neighbour to finish, so it is right only as part of a form that covers the neighbour too.
"""

from dataclasses import dataclass

from tpuchat.engine.sharding.model_spec import Blueprint, Kind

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
class Form:
    styles: Styles  # Its open styles.
    reason: str = ""  # Why the planner takes it over the default.
    obstacle: str = ""  # Why it is wrong at this size.


def is_closed(blueprint: Blueprint, pattern: str, style: str) -> bool:
    return style in WHOLE or style in CLOSED.get(blueprint.kinds[pattern], ())


def closed_style(blueprint: Blueprint, pattern: str, style: str) -> str:
    """The closed style that splits the weight the same way, if there is one."""
    kind = blueprint.kinds[pattern]
    if is_closed(blueprint, pattern, style):
        return style
    if kind == "embedding":
        return "embedding_rowwise"
    closing = _CLOSING.get(style.removeprefix("unit_").removeprefix("packed_"))
    return closing if closing and kind == "linear" else "replicate"


def block_of(blueprint: Blueprint, pattern: str) -> str:
    """The module within which shards pass from one weight to the next: an attention, an MLP, a set of experts."""
    for candidate in (pattern, pattern.rpartition(".")[0]):
        if blueprint.kinds.get(candidate) == "experts":
            return candidate
    layer, star, inside = pattern.partition(".*.")
    if not star:
        return pattern
    if "." not in inside and blueprint.kinds[pattern] == "linear":
        return f"{layer}.*"
    return f"{layer}.*.{inside.partition('.')[0]}"


def open_styles(blueprint: Blueprint, styles: Styles, block: str) -> Styles:
    return {
        pattern: style
        for pattern, style in styles.items()
        if not is_closed(blueprint, pattern, style) and block_of(blueprint, pattern) == block
    }


def is_attention(block: str) -> bool:
    return any(word in block.rpartition(".")[2] for word in ("attn", "attention"))


def forms_for(blueprint: Blueprint, block: str, ranks: int) -> list[Form]:
    """The open forms of a block, cheapest first. Having no open style at all is always right too."""
    if blueprint.kinds[block] == "experts":
        return [_experts(blueprint, block, ranks)]
    default = open_styles(blueprint, blueprint.default_rules, block)
    if not default:
        return []
    if not is_attention(block):
        return [Form(default, obstacle=_uneven_packing(blueprint, default, ranks))]
    counts = {(heads.query, heads.kv) for heads in blueprint.heads}
    uneven = [(query, kv) for query, kv in sorted(counts) if query % ranks or kv % ranks]
    obstacle = f"{uneven[0][0]} heads and {uneven[0][1]} KV heads do not divide among {ranks} ranks" if uneven else ""
    forms = [Form(default, obstacle=obstacle)]
    if block in blueprint.groupable and default == {f"{block}.{name}": style for name, style in _PROJECTIONS.items()}:
        lines_up = len(counts) == 1 and all(query % ranks == 0 and ranks % kv == 0 for query, kv in uneven)
        shared = {f"{block}.k_proj": "unit_colwise", f"{block}.v_proj": "unit_colwise", block: LOCAL_GROUPS}
        reason = f"{obstacle}, so each rank holds the one KV head that its query heads use"
        forms.append(Form(default | shared, reason, "" if lines_up else obstacle or "its layers' heads differ"))
    return forms


def _experts(blueprint: Blueprint, block: str, ranks: int) -> Form:
    # Not expert parallelism: sending each token to its experts' rank makes shapes that depend on the text.
    styles = {f"{block}.gate_up_proj": "packed_colwise", f"{block}.down_proj": "rowwise", block: "moe_tp_experts"}
    reason = "Every expert is split across the ranks; the default plan leaves them all whole on each"
    return Form(styles, reason, _uneven_packing(blueprint, styles, ranks))


def _uneven_packing(blueprint: Blueprint, styles: Styles, ranks: int) -> str:
    for weight in blueprint.weights:
        style = styles.get(weight.pattern) or styles.get(weight.pattern.removesuffix(".weight"))
        if style == "packed_colwise" and weight.shape[-2] % (2 * ranks):
            return f"an inner size of {weight.shape[-2] // 2} does not divide among {ranks} ranks"
    return ""
