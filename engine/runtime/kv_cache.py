"""One static cache for the life of the engine, and the record of which tokens it holds."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as hf

from tpuchat.engine.text.chat_template import shared_prefix

CHECKPOINTS = 4

# A sliding window gets a layer of full length: the mask still applies the window, and it can be rewound and padded.
_LAYERS = {
    hf.StaticLayer: hf.StaticLayer,
    hf.StaticSlidingWindowLayer: hf.StaticLayer,
    hf.LinearAttentionLayer: hf.LinearAttentionLayer,
    hf.LinearAttentionAndStaticFullAttentionLayer: hf.LinearAttentionAndStaticFullAttentionLayer,
    hf.LinearAttentionAndStaticSlidingWindowAttentionLayer: hf.LinearAttentionAndStaticFullAttentionLayer,
    hf.DummyLayer: hf.DummyLayer,
}


class UnsupportedModel(Exception):
    """Why the static loop cannot give this model's tokens. Completes the sentence "Using generate(), because"."""


class SpanCache(hf.Cache):  # type: ignore[misc]
    """Shows attention only the first `span` positions, so that its cost follows the tokens in use."""

    span: int

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer_idx].update(keys, values, *args, **kwargs)
        return keys[:, :, : self.span], values[:, :, : self.span]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.span, 0


@dataclass
class _Checkpoint:
    states: list[Tensor]
    length: int | None = None  # None while unused.


def copy_states(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def empty_layers(config: Any, context: int) -> list[Any]:
    try:
        stock = hf.StaticCache(config=config, max_cache_len=context).layers
    except (KeyError, AttributeError) as error:
        raise UnsupportedModel(f"transformers has no static cache for it ({error})") from error
    if unknown := {type(layer).__name__ for layer in stock if type(layer) not in _LAYERS}:
        raise UnsupportedModel(f"its cache has a kind of layer that cannot be rewound ({', '.join(sorted(unknown))})")
    return [
        _LAYERS[type(layer)](max_cache_len=context, number_of_states=getattr(layer, "number_of_states", 1))
        for layer in stock
    ]


class ChatCache:
    """Attention layers rewind to any token. Recurrent state cannot, so it goes back to a checkpoint."""

    def __init__(self, layers: list[Any], example: Any, device: torch.device) -> None:
        """`example` is a dynamic cache that the model has filled: only that tells this rank's true shapes."""
        self.tokens: list[int] = []
        self.for_model = SpanCache(layers=layers)
        self.offsets: list[Tensor] = []
        self.states: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.copy: Callable[[list[Tensor], list[Tensor]], None] = copy_states
        self._device = device
        for layer, filled in zip(layers, example.layers, strict=True):
            if isinstance(layer, hf.StaticLayer) and filled.keys is not None:
                self._allocate_attention(layer, filled)
            if isinstance(layer, hf.LinearAttentionLayer):
                self._allocate_states(layer, filled)
        if not self.buffers:
            raise UnsupportedModel("it keeps its state outside transformers' cache")
        self._blank, *self._checkpoints = (
            _Checkpoint([self._zeros(state.shape, state.dtype) for state in self.states])
            for _ in range(1 + CHECKPOINTS)
        )
        self._blank.length = 0

    @property
    def is_recurrent(self) -> bool:
        return bool(self.states)

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def reuse_for(self, prompt: list[int]) -> int:
        """Keep what can be kept of the prompt's start, but leave a token to feed. Returns how many were kept."""
        self.rewind(min(shared_prefix(self.tokens, prompt), len(prompt) - 1))
        return len(self.tokens)

    def rewind(self, length: int) -> None:
        if self.is_recurrent and length < len(self.tokens):
            for checkpoint in self._checkpoints:
                if (checkpoint.length or 0) > length:
                    checkpoint.length = None
            latest = max([self._blank, *self._checkpoints], key=_age)
            self.copy(self.states, latest.states)
            length = latest.length or 0
        del self.tokens[length:]

    def checkpoint(self) -> None:
        if self.is_recurrent and all(kept.length != len(self.tokens) for kept in self._checkpoints):
            oldest = min(self._checkpoints, key=_age)
            self.copy(oldest.states, self.states)
            oldest.length = len(self.tokens)

    def rehearse_copy(self) -> None:
        """Run the copy without changing what the cache stands for."""
        spare = min(self._checkpoints, key=_age)
        spare.length = None
        self.copy(spare.states, self.states)

    def _allocate_attention(self, layer: Any, filled: Any) -> None:
        def full_length(example: Tensor) -> Tensor:
            batch, heads, _, size = example.shape
            return self._zeros((batch, heads, layer.max_cache_len, size), example.dtype)

        layer.keys, layer.values = full_length(filled.keys), full_length(filled.values)
        layer.cumulative_length = self._offset()
        layer.device, layer.batch_size, layer.is_initialized = self._device, 1, True

    def _allocate_states(self, layer: Any, filled: Any) -> None:
        layer.cumulative_length_linear = self._offset()
        layer.device, layer.dtype, layer.conv_kernel_size = self._device, filled.dtype, filled.conv_kernel_size
        # A state of zeros is the same as none, and a flag that never changes never recompiles.
        layer.has_previous_state = filled.has_previous_state
        layer.is_conv_states_initialized = filled.is_conv_states_initialized
        layer.is_recurrent_states_initialized = filled.is_recurrent_states_initialized
        for kind in ("conv_states", "recurrent_states"):
            for index, example in getattr(filled, kind).items():
                if example is not None:
                    getattr(layer, kind)[index] = state = self._zeros(example.shape, example.dtype)
                    self.states.append(state)

    def _offset(self) -> Tensor:
        self.offsets.append(offset := _pinned(torch.tensor(0).to(self._device)))
        return offset

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._device.type == "cpu" and size:
            # Fresh pages cost nothing until they are written, so memory too follows the tokens in use.
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            zeros = torch.frombuffer(pages, dtype=dtype).view(shape).detach()
        else:
            zeros = torch.zeros(shape, dtype=dtype).to(self._device)
        self.buffers.append(_pinned(zeros))
        return zeros


def _age(checkpoint: _Checkpoint) -> int:
    return -1 if checkpoint.length is None else checkpoint.length


def _pinned(tensor: Tensor) -> Tensor:
    if tensor.is_cuda:  # A CUDA graph may write only to tensors that never move.
        torch._dynamo.mark_static_address(tensor)
    return tensor
