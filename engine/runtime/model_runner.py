"""Feeding tokens to the model and its cache, one step at a time, in shapes from a short list."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Program, Shape
from tpuchat.engine.generation.constraints import Constraints
from tpuchat.engine.generation.device_sampler import DeviceSampler
from tpuchat.engine.runtime.kv_cache import UNKNOWN_TOKEN, KVCache
from tpuchat.engine.runtime.step_builder import StepBuilder

_EAGER_CHUNK = 256


class Decoded(NamedTuple):
    """The result of a decode step. It is still on the device, and the next step may write over it."""

    logits: Tensor  # [vocabulary]
    summary: Tensor | None = None  # Of the token that the device sampled, if it samples.


class Verified(NamedTuple):
    """The result of a step that checks a draft, with one entry for each token that it was fed."""

    logits: tuple[Tensor, ...]
    summaries: Tensor | None = None  # [tokens, summary size], if the device samples.


class ModelRunner:
    """Launches steps, and never waits for them or compiles them: it uses the `programs` that it has, or runs eagerly.

    Prefill only fills the cache. The last token of a prompt goes through a decode step, so that only the decode
    program needs the output layer and the sampler.
    """

    def __init__(
        self, model: Any, cache: KVCache, backend: Backend, context: int, vocabulary: int, reads_chunks: bool = True
    ) -> None:
        """Without `reads_chunks`, a prompt goes through the decode step, one token at a time."""
        self.cache, self.backend, self.context, self.reads_chunks = cache, backend, context, reads_chunks
        self.constraints = Constraints(model.generation_config)
        self.programs: dict[Shape, Program] = {}
        self.sampler = None
        if backend.samples_on_device:
            self.sampler = DeviceSampler(backend, vocabulary, context, self.constraints.suppressed_ids)
        self.builder = StepBuilder(model, cache, backend, self.sampler)
        # A wrong guess has to be taken back, and recurrent state cannot be.
        self.draft_tokens = 0 if cache.is_recurrent or not reads_chunks else backend.draft_tokens_for(model)

    @property
    def longest_chat(self) -> int:
        """The most tokens that the runner can serve without another compile."""
        if not self.backend.compiles_eager_ops:
            return self.context
        longest = {shape.kind: shape.span for shape in sorted(self.programs, key=lambda shape: shape.span)}
        return min(longest.get(kind, 0) for kind in (("prefill", "decode") if self.reads_chunks else ("decode",)))

    def prefill(self, ids: list[int], checkpoint_at: int = 0) -> Iterator[Tensor]:
        """Feed the rest of `ids`, whose start the cache holds, and save the recurrent state after `checkpoint_at`.

        Each item launches one chunk. It is a small tensor that can be fetched to wait for that chunk.
        """
        cache = self.cache
        while (done := len(cache.tokens)) < len(ids):
            end = checkpoint_at if cache.is_recurrent and done < checkpoint_at else len(ids)
            shape = self._prefill_shape(end - done)
            cache.rewind(self._start_of_chunk(shape.tokens))
            start = len(cache.tokens)  # Rings may have made the cache go back further.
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

    def verify(self, shape: Shape, ids: list[int]) -> Verified:
        """Feed a token and the draft that follows it."""
        outputs = self.launch(shape, ids)
        return Verified(outputs[: len(ids)], *outputs[shape.tokens :])

    def verify_shape(self) -> Shape | None:
        """The shape that checks a draft, if one has been compiled whose span has room for it."""
        return min(self._compiled("verify", lambda shape: len(self.cache.tokens) + shape.tokens), default=None)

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
                # Where chunks are padded, pass the whole chat, or the padding would overwrite its later tokens.
                for _ in self.prefill(chat_tokens if self.backend.prefill_chunks else chat_tokens[:positions]):
                    if len(cache.tokens) >= positions:
                        break
        except Exception:
            cache.reset()
            raise

    def decodes_in_place(self) -> bool:
        """Run a decode step, and return whether it wrote into the cache's own memory rather than into a copy."""
        with self.scratch_cache(positions=1):
            before = [buffer.data for buffer in self.cache.kv_buffers]
            self.decode(0).logits.cpu()  # Fetching them waits for the step.
            return all(map(self.backend.was_updated_in_place, self.cache.kv_buffers, before))

    def _run(self, shape: Shape, ids: list[int], program: Program | None = None) -> tuple[Tensor, ...]:
        if self.builder.feeds_itself(shape):
            self.cache.before_last_step.length = len(self.cache.tokens)
        self.cache.append(ids, shape.tokens)
        program = program or self.programs.get(shape) or self.builder.eager_program(shape)
        return program()

    def _prefill_shape(self, remaining: int) -> Shape:
        if remaining == 1 or not self.reads_chunks:
            return self._decode_shape()
        if not self.backend.prefill_chunks:
            tokens = min(remaining, _EAGER_CHUNK)
            return Shape("prefill", tokens, len(self.cache.tokens) + tokens)
        # In this order, the first shape with a given number of tokens has the shortest span.
        chunks = sorted(self._compiled("prefill", lambda shape: self._start_of_chunk(shape.tokens) + shape.tokens))
        if self.cache.is_recurrent:  # Padding would enter the state, so take only a chunk that can be filled.
            chunks = [shape for shape in chunks if shape.tokens <= remaining]
        else:  # Take the smallest chunk that finishes in two launches, since a larger one would be mostly padding.
            chunks = [shape for shape in chunks if 2 * shape.tokens >= remaining][:1] or chunks
        return max(chunks, key=lambda shape: shape.tokens, default=self._decode_shape())

    def _start_of_chunk(self, tokens: int) -> int:
        """Padding must not run past the longest span, so the last chunk may start early and repeat some tokens."""
        return min(len(self.cache.tokens), self.longest_chat - tokens)

    def _decode_shape(self) -> Shape:
        """The compiled shape with the shortest span that covers the cache, or else an eager one that just fits."""
        needed = len(self.cache.tokens) + 1
        return min(self._compiled("decode", lambda _: needed), default=Shape("decode", 1, needed))

    def _compiled(self, kind: str, span_needed: Callable[[Shape], int]) -> list[Shape]:
        return [shape for shape in self.programs if shape.kind == kind and shape.span >= span_needed(shape)]
