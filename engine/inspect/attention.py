"""What one token attends to, in memory that grows only linearly with the text.

The tokens before it go in chunks into a cache of their own. Only the token itself then runs with eager attention, so
the weights that transformers returns are a single row for each head.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.inspect.padding import padded_length
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.kv_cache import KVCache
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.support import position_arguments
from tpuchat.engine.runtime.warmup import Warmup
from tpuchat.errors import SEE_ACTIVATIONS, BadInput, Failure
from tpuchat.protocol.queries import Attention

MOST_TOKENS_WITHOUT_A_CACHE = 512
# On a device that compiles each new size, a text is cut into these. It is not padded, which recurrent state would keep.
_CHUNKS = (256, 16, 1)
_REASON = "The attention view"

Weights = dict[int, Tensor]  # [heads, tokens] for each layer that has attention.


def weights_of_last_token(
    model: Any, ids: list[int], warmup: Warmup, group: ControlGroup, compiles: CompileLog
) -> Weights:
    """Every rank calls this. A model that the static loop cannot serve reads the whole text in one eager pass."""
    cache, start, span = None, 0, len(ids)
    if runner := warmup.runner:
        span = padded_length(warmup, len(ids))
        with compiles.expected_once("attention", f"cache of {span}", _REASON):
            cache = warmup.spare_cache(span)
        for size in _chunk_sizes(len(ids) - 1, runner):
            with compiles.expected_once("attention", f"{size} × {span}", _REASON):
                _feed(model, ids[: start + size], start, cache).logits.cpu()
            start += size
    with compiles.expected_once("attention", f"weights of {span}", _REASON), _eager_attention(model):
        output = _feed(model, ids, start, cache, output_attentions=True)
        found = [one.cpu() for one in getattr(output, "attentions", None) or () if isinstance(one, Tensor)]
    config = model.config.get_text_config()
    return {
        layer: _all_heads(matrix[0, :, -1, : len(ids)].float(), config, layer, group)
        for layer, matrix in _by_layer(found, config).items()
        if matrix.ndim == 4 and matrix.shape[-1] >= len(ids)
    }


def select(weights: Weights, layer: int | None, head: int | None) -> Attention:
    """Pick one layer and one head. None takes the mean of them all."""
    if not weights:
        raise Failure("This model gives no attention weights.", "It may have no attention, or not return its weights.")
    if layer is not None and layer not in weights:
        has_gaps = list(weights) != list(range(len(weights)))
        layers = ", ".join(map(str, weights)) if has_gaps else f"0 to {len(weights) - 1}"
        raise BadInput(f"There is no attention in layer {layer}.", f"Choose from {layers}.")
    chosen = list(weights.values()) if layer is None else [weights[layer]]
    heads = min(map(len, chosen))
    if head is not None and not 0 <= head < heads:
        raise BadInput(f"There is no head {head}.", f"Choose from 0 to {heads - 1}.")
    mean = torch.stack([rows.mean(0) if head is None else rows[head] for rows in chosen]).mean(0)
    if not mean.isfinite().all():
        raise Failure("These attention weights are not numbers.", SEE_ACTIVATIONS)
    return Attention(mean.tolist(), list(weights), heads)


def _chunk_sizes(tokens: int, runner: ModelRunner) -> Iterator[int]:
    while tokens:
        if not runner.reads_chunks:
            size = 1
        elif runner.backend.compiles_eager_ops:
            size = next(size for size in _CHUNKS if size <= tokens)
        else:
            size = min(tokens, _CHUNKS[0])
        yield size
        tokens -= size


def _feed(model: Any, ids: list[int], start: int, cache: KVCache | None, **options: Any) -> Any:
    """Run the model on the ids from `start` on, as generate() would. The cache holds those before it."""
    if cache:
        options |= {"cache": cache.for_model, "logits_to_keep": 1}
        for offset in cache.offsets:
            offset.copy_(torch.tensor(start))
    positions = position_arguments(model)(torch.arange(start, len(ids)).to(model.device))
    return model(input_ids=torch.tensor([ids[start:]]).to(model.device), use_cache=bool(cache), **positions, **options)


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """Let the model return attention weights, and afterwards leave it exactly as its compiled programs know it.

    transformers collects the weights through hooks, which it installs when they are first needed and never removes.
    """
    config = model.config.get_text_config()
    implementation = config._attn_implementation_internal
    modules = [(module, set(module._forward_hooks), set(vars(module))) for module in model.modules()]
    config._attn_implementation_internal = "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = implementation
        for module, hooks, attributes in modules:
            for hook in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[hook]
            if "_output_capturing_hooks_installed" not in attributes:
                vars(module).pop("_output_capturing_hooks_installed", None)


def _by_layer(found: list[Tensor], config: Any) -> dict[int, Tensor]:
    """Match the returned weights to their layers.

    Most hybrid models return nothing for a layer without attention, but some return its recurrent state.
    """
    kinds = getattr(config, "layer_types", None) or ()
    attending = [index for index, kind in enumerate(kinds) if "attention" in kind and "linear" not in kind]
    if len(found) == len(attending):
        return dict(zip(attending, found, strict=True))
    has_one_per_layer = len(found) == len(kinds)
    return {index: one for index, one in enumerate(found) if not (has_one_per_layer and "linear" in kinds[index])}


def _all_heads(own: Tensor, config: Any, layer: int, group: ControlGroup) -> Tensor:
    """Gather the heads. Each rank has a share of them, in order, unless the plan leaves attention unsharded."""
    is_whole = group.size == 1 or len(own) >= config.per_layer_config[layer].num_attention_heads
    return own if is_whole else group.concatenate(own)
