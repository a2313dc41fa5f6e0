"""Feeding tokens to the model and its cache, one step at a time, in shapes from a short list."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Program, Shape
from tpuchat.engine.generation.device_sampler import DeviceSampler
from tpuchat.engine.runtime.kv_cache import UNKNOWN_TOKEN, KVCache
from tpuchat.engine.runtime.step_builder import StepBuilder

_EAGER_CHUNK = 256


class Decoded(NamedTuple):
    """The result of a decode step. It is still on the device, and the next step may write over it."""

    logits: Tensor  # [vocabulary]
    summary: Tensor | None = None  # Of the token that the device sampled, if it samples.


def prefill_chunks(backend: Backend, context: int) -> list[int]:
    """The sizes that prefill is compiled for. At most half of the context, which leaves room to check them."""
    return sorted({min(chunk, context // 2) for chunk in backend.prefill_chunks})


class ModelRunner:
    """Launches steps, and never waits for them or compiles them: it uses the `programs` that it has, or runs eagerly.

    Prefill only fills the cache. The last token of a prompt goes through a decode step, so that only the decode
    program needs the output layer and the sampler.
    """

    def __init__(self, model: Any, cache: KVCache, backend: Backend, context: int, vocabulary: int) -> None:
        self.cache, self.backend, self.context = cache, backend, context
        self.programs: dict[Shape, Program] = {}
        self.sampler = DeviceSampler(backend, vocabulary, context) if backend.samples_on_device else None
        self.builder = StepBuilder(model, cache, backend, self.sampler)

    def essential_shapes(self) -> list[Shape]:
        """The shapes to compile before the first reply. Where eager work needs no compile, there are none."""
        if not self.backend.compiles_eager_ops:
            return []
        smallest_chunk = min(prefill_chunks(self.backend, self.context))
        return [Shape("prefill", smallest_chunk, self.context), Shape("decode", 1, self.context)]

    def optional_shapes(self) -> list[Shape]:
        """The shapes that only make replies faster, with the most useful first."""
        backend, context = self.backend, self.context
        shapes = [Shape("decode", 1, span) for span in backend.decode_spans(context)]
        shapes += [Shape("prefill", chunk, context) for chunk in prefill_chunks(backend, context)]
        if backend.draft_tokens and not self.cache.is_recurrent:  # A wrong guess has to be taken back.
            shapes.append(Shape("verify", 1 + backend.draft_tokens, context))
        return [shape for shape in shapes if shape not in self.essential_shapes()]

    def prefill(self, ids: list[int], checkpoint_at: int = 0) -> Iterator[Tensor]:
        """Feed the rest of `ids`, whose start the cache holds, and save the recurrent state after `checkpoint_at`.

        Each item launches one chunk. It is a small tensor that can be fetched to wait for that chunk.
        """
        cache = self.cache
        while (done := len(cache.tokens)) < len(ids):
            end = checkpoint_at if cache.is_recurrent and done < checkpoint_at else len(ids)
            shape = self._prefill_shape(end - done)
            # Padding must not run past the end of the cache, so the last chunk may start early and repeat some tokens.
            start = min(done, self.context - shape.tokens)
            cache.rewind(start)
            outputs = self.launch(shape, ids[start : min(end, start + shape.tokens)])
            if len(cache.tokens) == checkpoint_at:
                cache.checkpoint()
            yield outputs[-1]

    def decode(self, token: int) -> Decoded:
        """Feed one token."""
        return Decoded(*self.launch(self._decode_shape(), [token]))

    def decode_sampled(self) -> Decoded:
        """Feed the token that the last step sampled on the device. The host need not know it, and uploads nothing."""
        return Decoded(*self._run(self._decode_shape(), [UNKNOWN_TOKEN]))

    def verify_shape(self) -> Shape | None:
        """The shape that checks a draft, if it has been compiled and the cache has room for it."""
        room = self.context - len(self.cache.tokens)
        return next((shape for shape in self.programs if shape.kind == "verify" and shape.tokens <= room), None)

    def launch(self, shape: Shape, ids: list[int], program: Program | None = None) -> tuple[Tensor, ...]:
        """Upload `ids`, padded to the shape, and launch one step on them. A `program` replaces the shape's own."""
        self.builder.input_ids(shape).copy_(torch.tensor([ids + [0] * (shape.tokens - len(ids))]))
        self.builder.position.copy_(torch.tensor(len(self.cache.tokens)))
        return self._run(shape, ids, program)

    @contextmanager
    def scratch_cache(self, positions: int) -> Iterator[None]:
        """Lend an empty cache, of which the first `positions` may be written, and then give the chat its cache back.

        Keys and values are too large to save, so the chat's tokens at those positions are fed again. After an
        exception the cache is left empty.
        """
        cache = self.cache
        try:
            with cache.set_aside() as chat_tokens:
                yield
                cache.rewind(0)
                for _ in self.prefill(chat_tokens):
                    if len(cache.tokens) >= positions:
                        break
        except Exception:
            cache.reset()
            raise

    def _run(self, shape: Shape, ids: list[int], program: Program | None = None) -> tuple[Tensor, ...]:
        if self.builder.samples_in(shape):
            self.cache.before_last_step.length = len(self.cache.tokens)
        self.cache.tokens += ids
        program = program or self.programs.get(shape) or self.builder.eager_program(shape)
        return program()

    def _prefill_shape(self, remaining: int) -> Shape:
        if remaining == 1:
            return self._decode_shape()
        if not self.backend.prefill_chunks:
            tokens = min(remaining, _EAGER_CHUNK)
            return Shape("prefill", tokens, len(self.cache.tokens) + tokens)
        chunks = sorted(shape for shape in self.programs if shape.kind == "prefill")
        if self.cache.is_recurrent:  # Padding would enter the state, so take the largest chunk that can be filled.
            return next((shape for shape in reversed(chunks) if shape.tokens <= remaining), self._decode_shape())
        # Take the smallest chunk that finishes in two launches, since a larger one would be mostly padding.
        return next((shape for shape in chunks if 2 * shape.tokens >= remaining), chunks[-1])

    def _decode_shape(self) -> Shape:
        """The compiled shape with the shortest span that covers the cache, or else an eager one that just fits."""
        needed = len(self.cache.tokens) + 1
        fitting = (shape for shape in self.programs if shape.kind == "decode" and shape.span >= needed)
        return min(fitting, default=Shape("decode", 1, needed))
