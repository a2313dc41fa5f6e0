"""The bytes that a plan puts on each rank."""

import math

from tpuchat.engine.sharding import valid_layouts
from tpuchat.engine.sharding.model_spec import ModelSpec, Weight
from tpuchat.engine.sharding.valid_layouts import Styles

_PREFILL_TOKENS = 512
_RUNTIME_BYTES = 256 * 1024**2


def governing(pattern: str, styles: Styles) -> str | None:
    """The key of the rule that shards a parameter: its own pattern, or else its module's."""
    return next((key for key in (pattern, pattern.rpartition(".")[0]) if key in styles), None)


def shard_shape(spec: ModelSpec, weight: Weight, styles: Styles, ranks: int, rank: int) -> tuple[int, ...]:
    style = styles.get(governing(weight.pattern, styles) or "", "")
    shape = list(weight.shape)
    if style.startswith("embedding"):
        axis = 0 if style == "embedding_rowwise" else 1
    elif "colwise" in style:
        axis = max(len(shape) - 2, 0)
    elif "rowwise" in style and len(shape) > 1:
        axis = -1
    else:
        return weight.shape
    if style.startswith("unit"):
        shape[axis] //= math.gcd(shape[axis] // spec.heads[0].size, ranks)
    else:  # As torch.chunk cuts: the last ranks get what is left.
        piece = math.ceil(shape[axis] / ranks)
        shape[axis] = max(0, min(piece, shape[axis] - rank * piece))
    return tuple(shape)


def weight_bytes(spec: ModelSpec, weights: list[Weight], styles: Styles, ranks: int, rank: int) -> int:
    return sum(math.prod(shard_shape(spec, one, styles, ranks, rank)) * one.itemsize for one in weights)


def cache_bytes(spec: ModelSpec, styles: Styles, ranks: int, tokens: int) -> int:
    """The keys and values of this many tokens. A layer with a sliding window keeps only the latest."""
    split, numbers = _attention_is_split(spec, styles), 0
    for heads in spec.heads:
        kv_heads = max(heads.kv // ranks if split else heads.kv, 1)
        numbers += kv_heads * heads.cached_per_token * min(tokens, heads.ring_length or tokens)
    return numbers * spec.cache_itemsize


def working_bytes(spec: ModelSpec, styles: Styles, ranks: int) -> tuple[int, int]:
    """The memory that a step needs besides weights and cache, as a fixed part and a part for each cached position.

    The second is for one layer's attention scores during prefill.
    """
    query_heads = max((heads.query for heads in spec.heads), default=0)
    if _attention_is_split(spec, styles):
        query_heads //= ranks
    # Prefill converts the int8 experts of one layer at a time, which take less than two of the largest stack.
    stacks = [one for one in spec.weights if one.itemsize == 1 and len(one.shape) == 3]
    largest_stack = max((weight_bytes(spec, [one], styles, ranks, 0) for one in stacks), default=0)
    converted_experts = 2 * largest_stack * spec.cache_itemsize
    return _RUNTIME_BYTES + 64 * spec.vocabulary + converted_experts, _PREFILL_TOKENS * query_heads * 4


def _attention_is_split(spec: ModelSpec, styles: Styles) -> bool:
    return any(
        not valid_layouts.is_closed(spec, pattern, style)
        and valid_layouts.is_attention(valid_layouts.block_of(spec, pattern))
        for pattern, style in styles.items()
    )
