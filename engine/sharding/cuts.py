"""Describes how a plan cuts each weight, so that a client can draw it."""

from collections import defaultdict
from dataclasses import replace

from tpuchat.engine.sharding import memory
from tpuchat.engine.sharding.inferred_styles import PROJECTIONS
from tpuchat.engine.sharding.model_spec import ModelSpec, Weight
from tpuchat.engine.sharding.valid_layouts import Styles
from tpuchat.protocol.records import Cut


def cuts_for(spec: ModelSpec, styles: Styles, ranks: int) -> dict[str, Cut]:
    """Return a cut for each rule, and for each linear layer, embedding or stack of experts that has no rule."""
    # A rule for a whole module comes just before the weights inside it.
    governed: dict[str, list[Weight]] = defaultdict(list)
    outermost_first = sorted(styles, key=len)
    for weight in spec.weights:
        module = weight.pattern.rpartition(".")[0]
        for pattern in outermost_first:
            if weight.pattern.startswith(f"{pattern}."):
                governed.setdefault(pattern, [])
        if rule := memory.governing(weight.pattern, styles):
            governed[rule].append(weight)
        elif spec.kinds.get(module) in ("linear", "embedding"):
            governed[module].append(weight)
        elif spec.kinds.get(module) == "experts":
            governed[weight.pattern].append(weight)
    cuts = {pattern: _cut(spec, pattern, governed[pattern], styles, ranks) for pattern in [*governed, *styles]}
    if spec.tied and governed[spec.tied[0]] and not governed[head := spec.tied[1]]:
        shared = replace(governed[spec.tied[0]][0], pattern=f"{head}.weight", itemsize=0)  # It takes no more memory.
        cuts[head] = _cut(spec, head, [shared], styles, ranks)
    return cuts


def _cut(spec: ModelSpec, pattern: str, weights: list[Weight], styles: Styles, ranks: int) -> Cut:
    parent, _, name = pattern.rpartition(".")
    kind = "experts" if spec.kinds.get(parent) == "experts" else spec.kinds[pattern]
    if not weights:
        return Cut(kind=kind)
    first, style = weights[0], styles.get(pattern, "")
    axis, sizes, head_size = memory.split_axis(first, styles), [], 0
    if axis is not None:
        axis %= len(first.shape)
        sizes = [memory.shard_shape(spec, first, styles, ranks, rank)[axis] for rank in range(ranks)]
        if style.startswith("unit"):
            sizes = sizes[: first.shape[axis] // sizes[0]]
        if name in PROJECTIONS and axis == (1 if name == "o_proj" else 0):
            for heads in spec.attention.get(parent, ()):
                if first.shape[axis] == heads.size * (heads.kv if name in ("k_proj", "v_proj") else heads.query):
                    head_size = heads.size
    return Cut(
        kind=kind,
        shape=list(first.shape),
        axis=axis,
        sizes=sizes,
        packed=axis is not None and style.startswith("packed") and len(first.shape) > 1,
        head_size=head_size,
        holds_kv_heads=name in ("k_proj", "v_proj"),
        layers=sum(weight.pattern == first.pattern for weight in weights),
        bytes=sum(weight.bytes for weight in weights),
        bytes_per_rank=memory.weight_bytes(spec, weights, styles, ranks, 0),
    )
