"""The cache of a sliding-window layer, as a ring that keeps only the latest positions.

transformers' own layer shifts its contents and counts in Python, so it cannot be padded, rewound or traced once for
all positions. In a ring, position p lives in slot p % length, and the mask is told which position each slot holds.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as hf

# A ring's extra slots beyond its window. They keep padding from overwriting the window, and let an edit or a
# regenerated reply go back this far without the prompt being read again.
SLACK = 1024
_WINDOWED = ("sliding_attention", "chunked_attention", "compressed_sparse_attention", "heavily_compressed_attention")
# Moshi's mask ignores its window, and that of Gemma 4 Unified cannot take an offset for each slot.
_MODELS_WITHOUT_RINGS = ("moshi", "gemma4_unified")


def ring_lengths(config: Any, slack: int = SLACK) -> list[int | None]:
    """For each layer, the length of its ring, or None if it keeps every position. All rings are equally long."""
    layers = zip(*hf.get_layer_types_and_kwargs(config.get_text_config(decoder=True)), strict=False)
    windows = [settings["sliding_window"] if kind in _WINDOWED else None for kind, settings in layers]
    # Remote code often builds masks of its own, which would not fit a ring.
    if config.model_type in _MODELS_WITHOUT_RINGS or not type(config).__module__.startswith("transformers."):
        return [None] * len(windows)
    widest = max(filter(None, windows), default=0)
    return [widest + slack if window else None for window in windows]


def next_slots(layer: Any, tokens: int) -> Tensor:
    """Where a static layer, with or without a ring, keeps its next `tokens` positions."""
    positions: Tensor = torch.arange(tokens, device=layer.keys.device) + layer.cumulative_length
    return positions % layer.max_cache_len if isinstance(layer, RingLayer) else positions


class RingLayer(hf.StaticLayer):  # type: ignore[misc]
    is_sliding = True
    slack = SLACK

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slots = next_slots(self, keys.shape[2])
        self.cumulative_length.add_(keys.shape[2])
        self.keys.index_copy_(2, slots, keys)
        self.values.index_copy_(2, slots, values)
        return self.keys, self.values

    def mask_sizes(self, new_tokens: int, span: int) -> tuple[int, Tensor]:
        """How many slots attention reads, and what to add to each one's index to get its position after this step.

        transformers computes `arange(count) + kv_offset`, so an offset of shape [count] gives each slot its own
        position. A slot that has not been written gets zero, which places it after every token, where it is masked.
        """
        count = min(span, self.max_cache_len)
        slots = torch.arange(count, device=self.keys.device)
        positions_since = (self.cumulative_length + new_tokens - 1 - slots).clamp(min=0)
        return count, positions_since - positions_since % self.max_cache_len
