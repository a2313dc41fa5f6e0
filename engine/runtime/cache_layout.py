"""Which tensors each layer of a model's cache holds, learnt by letting the model fill one.

The planner does that on the meta device and the engine on the real one, so that they count the same bytes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache

from tpuchat.engine.runtime.support import position_arguments

# The attribute of a cache layer that holds a tensor. The last four are dicts of tensors.
Attribute = Literal["keys", "values", "compressed_states", "compression_tails", "conv_states", "recurrent_states"]
_STATES: tuple[Attribute, ...] = ("compression_tails", "conv_states", "recurrent_states")


@dataclass(frozen=True)
class CacheTensor:
    """One tensor of one layer."""

    layer: int
    attribute: Attribute
    key: str | int | None  # Its place in the attribute, if that is a dict.
    example_shape: tuple[int, ...]  # Unless it is state, the axis before the last grows with the chat.
    dtype: torch.dtype
    positions_per_row: int = 1

    @property
    def is_state(self) -> bool:
        """Whether it sums up the whole chat in a fixed size, and so cannot be rewound."""
        return self.attribute in _STATES

    def shape(self, context: int, ring_length: int | None = None) -> tuple[int, ...]:
        if self.is_state:
            return self.example_shape
        positions = min(context, ring_length) if ring_length and self.key is None else context
        *outer, _, size = self.example_shape
        return (*outer, math.ceil(positions / self.positions_per_row), size)


class ExampleCache(DynamicCache):  # type: ignore[misc]
    """transformers' own growing cache, which can describe what a model has put into it."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self._group_sizes: dict[tuple[int, str], int] = {}

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        **more: Any,
    ) -> Any:
        self._group_sizes[layer_idx, name] = group_size
        return super().update_compressed_states(
            states, layer_idx, attention_mask, query_length, group_size, name, **more
        )

    def layout(self) -> list[CacheTensor]:
        return [tensor for index in range(len(self.layers)) for tensor in self._tensors_of(index)]

    def _tensors_of(self, index: int) -> Iterator[CacheTensor]:
        attributes: tuple[Attribute, ...] = ("keys", "values", "compressed_states", *_STATES)
        for attribute in attributes:
            held = getattr(self.layers[index], attribute, None)
            for key, tensor in held.items() if isinstance(held, dict) else [(None, held)]:
                if tensor is not None and tensor.ndim > 1:  # An unwritten layer holds an empty 1-D tensor.
                    group_size = self._group_sizes.get((index, str(key)), 1)
                    yield CacheTensor(index, attribute, key, tuple(tensor.shape), tensor.dtype, group_size)


def fill_example_cache(model: Any, ids: list[int]) -> tuple[ExampleCache, Tensor]:
    """Run one plain forward pass. Returns the cache that it filled, and its logits: [1, tokens, vocabulary]."""
    cache, input_ids = ExampleCache(model.config), torch.tensor([ids]).to(model.device)
    positions = position_arguments(model)(torch.arange(len(ids)).to(model.device))
    return cache, model(input_ids=input_ids, cache=cache, use_cache=True, **positions).logits
