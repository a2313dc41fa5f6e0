"""The cache as the model sees it: transformers' own layers, of which a step reads only a span."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as hf

from tpuchat.engine.runtime.compressed_cache import CompressedLayer, CompressedRingLayer
from tpuchat.engine.runtime.ring_cache import SLACK, RingLayer, next_slots, ring_lengths
from tpuchat.engine.runtime.support import UnsupportedModel

# A sliding window that gets no ring gets a layer of full length. The mask still applies the window.
_LAYERS = {
    hf.StaticLayer: hf.StaticLayer,
    hf.StaticSlidingWindowLayer: hf.StaticLayer,
    hf.StaticCompressedLayer: CompressedLayer,
    hf.StaticSlidingWindowCompressedLayer: CompressedLayer,
    hf.LinearAttentionLayer: hf.LinearAttentionLayer,
    hf.LinearAttentionAndStaticFullAttentionLayer: hf.LinearAttentionAndStaticFullAttentionLayer,
    hf.LinearAttentionAndStaticSlidingWindowAttentionLayer: hf.LinearAttentionAndStaticFullAttentionLayer,
    hf.DummyLayer: hf.DummyLayer,
}


class SpanCache(hf.Cache):  # type: ignore[misc]
    """Attention is shown only the first `span` positions, and so reads only those."""

    span = 0

    def set_span(self, span: int) -> None:
        self.span = span
        for layer in self.layers:
            if isinstance(layer, CompressedLayer):
                layer.max_compression_len = span

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layer = self.layers[layer_idx]
        if keys.shape[2] > 1 and layer.is_initialized:
            keys, values = _append_rows(layer, keys, values)
        else:
            keys, values = layer.update(keys, values, *args, **kwargs)
        return keys[:, :, : self.span], values[:, :, : self.span]

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """A copy, since a model may go on using it after `update` has moved the layer's own count."""
        return self.get_seq_length(layer_idx) + 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int | Tensor]:
        layer = self.layers[layer_idx]
        return layer.mask_sizes(query_length, self.span) if isinstance(layer, RingLayer) else (self.span, 0)


def _append_rows(layer: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `layer.update` does, with the cache seen as one list of rows.

    A TPU scatters only along the first axis. For several positions of [1, heads, length, size] it would transpose the
    whole cache and back, and so hold it twice.
    """
    _, heads, tokens, _ = keys.shape
    slots = next_slots(layer, tokens)
    rows = (torch.arange(heads, device=keys.device)[:, None] * layer.max_cache_len + slots).flatten()
    layer.cumulative_length.add_(tokens)
    for buffer, new in ((layer.keys, keys), (layer.values, values)):
        buffer.flatten(0, 2).index_copy_(0, rows, new.flatten(0, 2))
    return layer.keys, layer.values


def empty_layers(config: Any, context: int, slack: int = SLACK) -> list[Any]:
    """The layers of a static cache for this model, with no memory yet."""
    try:
        stock = hf.StaticCache(config=config, max_cache_len=context).layers
    except (KeyError, AttributeError) as error:
        raise UnsupportedModel(f"transformers has no static cache for it ({error})") from error
    if unknown := {type(layer).__name__ for layer in stock if type(layer) not in _LAYERS}:
        raise UnsupportedModel(f"its cache has a kind of layer that cannot be rewound ({', '.join(sorted(unknown))})")
    rings = [ring if ring and ring < context else None for ring in ring_lengths(config, slack)]
    return [_empty_layer(layer, context, ring, slack) for layer, ring in zip(stock, rings, strict=False)]


def _empty_layer(stock: Any, context: int, ring_length: int | None, slack: int) -> Any:
    kind = _LAYERS[type(stock)]
    if ring_length is None:
        return kind(max_cache_len=context, number_of_states=getattr(stock, "number_of_states", 1))
    ring = (CompressedRingLayer if kind is CompressedLayer else RingLayer)(max_cache_len=ring_length)
    ring.slack = slack
    return ring
