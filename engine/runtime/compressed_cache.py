"""The cache of sparse attention, as in DeepSeek V3.2 and V4, GLM-5 and Qwen4.

Besides keys and values, such a layer keeps one or more named streams, with a compressed row for each group of
positions. Where a group has several positions, the unfinished one is kept as the stream's tail, which is recurrent
state like any other.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as hf

from tpuchat.engine.runtime.ring_cache import RingLayer


class CompressedLayer(hf.StaticCompressedLayer):  # type: ignore[misc]
    max_compression_len: int  # transformers sizes the compression mask by this, so each step sets it to its span.

    def update_compressed_states(
        self,
        states: Tensor,  # [1, new groups, size]
        attention_mask: Tensor,  # [1, span + 1], the number of tokens up to each position, ending at the last new one.
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Any = None,
    ) -> Tensor:
        """Write the new groups, and return the part of the stream that lies within the span."""
        if tail is not None:
            self.compression_tails[name].copy_(tail)
        stream: Tensor = self.compressed_states[name]
        first = attention_mask[0, -query_length - 1] // group_size
        stream.flatten(0, 1).index_copy_(0, first + torch.arange(states.shape[1], device=states.device), states[0])
        return stream[:, : math.ceil(self.max_compression_len / group_size)]


class CompressedRingLayer(CompressedLayer, RingLayer):
    """Its keys and values have a sliding window, and its streams cover the whole chat."""
