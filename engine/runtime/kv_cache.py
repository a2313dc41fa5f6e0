"""One static cache for the life of the engine, and the record of which tokens it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as hf

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.runtime.cache_layout import CacheTensor, ExampleCache
from tpuchat.engine.runtime.ring_cache import RingLayer
from tpuchat.engine.runtime.span_cache import SpanCache
from tpuchat.engine.runtime.support import UnsupportedModel
from tpuchat.engine.text.chat_template import common_prefix_len

UNKNOWN_TOKEN = -1  # Stands among the cache's tokens for one that so far only the device knows.
_CHECKPOINTS = 4
# Recurrent state is held as the live one, a blank one, the one before the last step, and the checkpoints.
STATE_COPIES = 3 + _CHECKPOINTS


@dataclass
class Checkpoint:
    """A copy of the recurrent state."""

    states: list[Tensor]
    length: int | None = None  # How many tokens the state had seen, or None if the copy is not in use.


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class KVCache:
    """Keys and values can be rewound to any token, and those in a ring as far as it remembers.

    Recurrent state cannot, so it goes back to a checkpoint.
    """

    def __init__(self, layers: list[Any], example: ExampleCache, backend: Backend, context: int) -> None:
        """`example` has been filled by the model. Only that tells the true shapes on this rank."""
        if len(example.layers) > len(layers):
            raise UnsupportedModel("it runs some layers in a loop, and adds to its cache for each round")
        self.tokens: list[int] = []
        self.for_model = SpanCache(layers=layers)
        self.kv_buffers: list[Tensor] = []  # Keys, values and compressed streams.
        self.states: list[Tensor] = []  # The recurrent and convolution states.
        self.offsets: list[Tensor] = []  # Each layer's count of its tokens, which every step sets first.
        self._backend = backend
        self._grouped_streams: list[Tensor] = []  # Those with one row for several positions.
        self._rings = [layer for layer in layers if isinstance(layer, RingLayer)]
        self._written = 0  # One more than the highest position written, padding included, since the cache was empty.
        for wanted in example.layout():
            self._allocate(layers[wanted.layer], wanted, context)
        for layer, filled in zip(layers, example.layers, strict=True):
            self._mark_as_initialized(layer, filled)
        if not self.kv_buffers and not self.states:
            raise UnsupportedModel("it keeps its state outside transformers' cache")
        self._blank = self._new_checkpoint(length=0)
        # A step that is launched ahead may turn out to be past the reply's end, so it saves the state here first.
        self.before_last_step = self._new_checkpoint()
        self._checkpoints = [self._new_checkpoint() for _ in range(_CHECKPOINTS)]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.states)

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.kv_buffers) + STATE_COPIES * sum(s.nbytes for s in self.states)

    @property
    def ring_size(self) -> tuple[int, int]:
        """The length of a ring, and the bytes of all of them."""
        length = max((ring.max_cache_len for ring in self._rings), default=0)
        return length, sum(ring.keys.nbytes + ring.values.nbytes for ring in self._rings)

    def append(self, ids: list[int], padded_length: int) -> None:
        """Record that a step is feeding `ids`, and writes `padded_length` positions for them."""
        self._written = max(self._written, len(self.tokens) + padded_length)
        self.tokens += ids

    def keep_prefix_of(self, ids: list[int]) -> None:
        """Keep as much of the start of `ids` as the cache holds, and drop the rest."""
        self.rewind(common_prefix_len(self.tokens, ids))

    def commit(self, ids: list[int]) -> None:
        """Fill in from `ids` the tokens that only the device knew, and take back any that are not theirs."""
        pairs = zip(self.tokens, ids, strict=False)
        self.tokens[: len(ids)] = [token if fed == UNKNOWN_TOKEN else fed for fed, token in pairs]
        self.keep_prefix_of(ids)

    def rewind(self, length: int) -> None:
        """Drop the tokens after the first `length`. A cache with rings or recurrent state may have to drop more."""
        if length >= len(self.tokens):
            return
        if self.is_recurrent:
            copies = [self._blank, self.before_last_step, *self._checkpoints]
            for checkpoint in copies:
                if _length_of(checkpoint) > length:
                    checkpoint.length = None
            latest = max(copies, key=_length_of)
            copy_tensors(self.states, latest.states)
            length = _length_of(latest)
        del self.tokens[length:]
        if self._rings_have_wrapped and self._written - length > self._rings[0].slack:
            self.rewind(0)  # Some of the window has been written over.
        if not self.tokens:
            self._written = 0

    def checkpoint(self) -> Checkpoint:
        """Save the recurrent state so that the cache can be rewound to here. This replaces the earliest checkpoint."""
        for checkpoint in (self._blank, *self._checkpoints):
            if checkpoint.length == len(self.tokens):
                return checkpoint
        earliest = min(self._checkpoints, key=_length_of)
        copy_tensors(earliest.states, self.states)
        earliest.length = len(self.tokens)
        return earliest

    def warm_up_copies(self) -> None:
        """Copy the recurrent state once, which compiles the copies on a TPU. The cache must be empty."""
        copy_tensors(self.states, self._blank.states)

    @contextmanager
    def set_aside(self) -> Iterator[list[int]]:
        """Empty the cache for a while, then bring back its tokens, its recurrent state and its checkpoints.

        It yields the tokens. The caller must put back the keys and values that it has written over, by feeding those
        tokens again. That cannot restore a ring that has wrapped, nor a row that stands for several positions, so
        those are copied to the host and back.
        """
        tokens, current, written = list(self.tokens), self.checkpoint(), self._written
        rings = [buffer for ring in self._rings if self._rings_have_wrapped for buffer in (ring.keys, ring.values)]
        to_save = rings + (self._grouped_streams if tokens else [])
        saved = [buffer.to("cpu", copy=True) for buffer in to_save]
        lengths = [checkpoint.length for checkpoint in self._checkpoints]
        self.rewind(0)
        yield tokens
        for checkpoint, length in zip(self._checkpoints, lengths, strict=True):
            checkpoint.length = length
        copy_tensors(self.states, current.states)
        copy_tensors(to_save, saved)
        self.tokens, self._written, self.before_last_step.length = tokens, written, None

    def reset(self) -> None:
        """Start again from zeros. A step that failed may have left NaNs, or used up the buffers donated to it."""
        for tensor in (*self.kv_buffers, *self.states):
            self._backend.clear(tensor)
        for checkpoint in (self.before_last_step, *self._checkpoints):
            checkpoint.length = None
        self.tokens, self._written = [], 0

    @property
    def _rings_have_wrapped(self) -> bool:
        return any(self._written > ring.max_cache_len for ring in self._rings)

    def _allocate(self, layer: Any, wanted: CacheTensor, context: int) -> None:
        ring_length = layer.max_cache_len if isinstance(layer, RingLayer) else None
        tensor = self._backend.zeros(wanted.shape(context, ring_length), wanted.dtype)
        if wanted.key is None:
            setattr(layer, wanted.attribute, tensor)
        else:
            getattr(layer, wanted.attribute)[wanted.key] = tensor
        (self.states if wanted.is_state else self.kv_buffers).append(tensor)
        if wanted.positions_per_row > 1 and not wanted.is_state:
            self._grouped_streams.append(tensor)

    def _mark_as_initialized(self, layer: Any, filled: Any) -> None:
        """Set what transformers would set when the layer got its first tokens."""
        layer.device = self._backend.device
        if isinstance(layer, hf.StaticLayer) and filled.keys is not None:
            layer.cumulative_length, layer.batch_size, layer.is_initialized = self._new_offset(), 1, True
        if isinstance(layer, hf.LinearAttentionLayer):
            layer.cumulative_length_linear = self._new_offset()
            layer.dtype, layer.conv_kernel_size = filled.dtype, filled.conv_kernel_size
            # The layer always claims to have a state. One of zeros acts like none, and a fixed flag never recompiles.
            layer.has_previous_state = filled.has_previous_state
            layer.is_conv_states_initialized = filled.is_conv_states_initialized
            layer.is_recurrent_states_initialized = filled.is_recurrent_states_initialized

    def _new_offset(self) -> Tensor:
        self.offsets.append(self._backend.zeros((), torch.long))
        return self.offsets[-1]

    def _new_checkpoint(self, length: int | None = None) -> Checkpoint:
        return Checkpoint([self._backend.zeros(state.shape, state.dtype) for state in self.states], length)


def _length_of(checkpoint: Checkpoint) -> int:
    return -1 if checkpoint.length is None else checkpoint.length
