"""The bytes that a plan puts on each rank."""

import math
from collections.abc import Callable

from tpuchat.engine.runtime.kv_cache import STATE_COPIES
from tpuchat.engine.sharding import valid_layouts
from tpuchat.engine.sharding.model_spec import ModelSpec, Weight
from tpuchat.engine.sharding.valid_layouts import Styles

_PREFILL_TOKENS = 512
_RUNTIME_BYTES = 256 * 1024**2


def governing(pattern: str, styles: Styles) -> str | None:
    """The key of the rule that shards a parameter: its own pattern, or else its module's."""
    return next((key for key in (pattern, pattern.rpartition(".")[0]) if key in styles), None)


def split_axis(weight: Weight, styles: Styles) -> int | None:
    """The axis along which the ranks divide a weight, or None if each holds all of it."""
    style = styles.get(governing(weight.pattern, styles) or "", "")
    if style.startswith("embedding"):
        return 0 if style == "embedding_rowwise" else 1
    if "colwise" in style:
        return max(len(weight.shape) - 2, 0)
    return -1 if "rowwise" in style and len(weight.shape) > 1 else None


def shard_shape(spec: ModelSpec, weight: Weight, styles: Styles, ranks: int, rank: int) -> tuple[int, ...]:
    if (axis := split_axis(weight, styles)) is None:
        return weight.shape
    shape = list(weight.shape)
    if styles[governing(weight.pattern, styles) or ""].startswith("unit"):
        shape[axis] //= math.gcd(shape[axis] // spec.heads[0].size, ranks)
    else:  # As torch.chunk cuts: the last ranks get what is left.
        piece = math.ceil(shape[axis] / ranks)
        shape[axis] = max(0, min(piece, shape[axis] - rank * piece))
    return tuple(shape)


def weight_bytes(spec: ModelSpec, weights: list[Weight], styles: Styles, ranks: int, rank: int) -> int:
    return sum(math.prod(shard_shape(spec, one, styles, ranks, rank)) * one.itemsize for one in weights)


def cache_bytes(spec: ModelSpec, styles: Styles, ranks: int, tokens: int) -> int:
    """The cache of this many tokens, without its recurrent state. A sliding window keeps only the latest."""
    split, total = _split_attention(spec, styles), 0
    for tensor, ring_length, attention in spec.cache:
        if not tensor.is_state:
            shape = list(tensor.shape(tokens, ring_length))
            if tensor.attribute in ("keys", "values") and attention in split:
                shape[1] = max(shape[1] // ranks, 1)  # Latent attention caches one head, which every rank needs.
            total += math.prod(shape) * tensor.dtype.itemsize
    return total


def state_bytes(spec: ModelSpec) -> int:
    """The recurrent state with its checkpoints, which every rank holds whole."""
    states = (tensor for tensor, *_ in spec.cache if tensor.is_state)
    return STATE_COPIES * sum(math.prod(state.example_shape) * state.dtype.itemsize for state in states)


def needed_bytes(spec: ModelSpec, styles: Styles, ranks: int, cache_copies: int) -> Callable[[int], int]:
    """Return a function from the context to all that rank 0, which holds the most, needs."""
    fixed_work, work_per_token = _working_bytes(spec, styles, ranks)
    fixed = weight_bytes(spec, spec.weights, styles, ranks, rank=0) + state_bytes(spec) + fixed_work
    return lambda tokens: fixed + cache_copies * cache_bytes(spec, styles, ranks, tokens) + work_per_token * tokens


def _working_bytes(spec: ModelSpec, styles: Styles, ranks: int) -> tuple[int, int]:
    """The memory that a step needs besides weights and cache, as a fixed part and a part for each cached position.

    The second is for one layer's attention scores during prefill, and for the keys and values that latent attention
    expands its cache to.
    """
    split, per_token = _split_attention(spec, styles), 0
    cached_heads = {one.attention: one.tensor.example_shape[1] for one in spec.cache if one.tensor.attribute == "keys"}
    for pattern, kinds in spec.attention.items():
        for heads in kinds:
            is_expanded = cached_heads.get(pattern) == 1 and heads.kv > 1
            per_head = _PREFILL_TOKENS * 4 + is_expanded * 2 * heads.size * spec.activation_itemsize
            per_token = max(per_token, per_head * (heads.query // ranks if pattern in split else heads.query))
    # Prefill converts the int8 experts of one layer at a time, which take less than two of the largest stack.
    stacks = [one for one in spec.weights if one.itemsize == 1 and len(one.shape) == 3]
    largest_stack = max((weight_bytes(spec, [one], styles, ranks, 0) for one in stacks), default=0)
    converted_experts = 2 * largest_stack * spec.activation_itemsize
    return _RUNTIME_BYTES + 64 * spec.vocabulary + converted_experts, per_token


def _split_attention(spec: ModelSpec, styles: Styles) -> set[str]:
    """The attention modules of which each rank computes only some heads."""
    return {
        pattern
        for pattern in spec.attention
        if valid_layouts.open_styles(spec, styles, valid_layouts.block_of(spec, pattern))
    }
