"""Feeding tokens to the model and its cache, one step at a time, in shapes from a short list."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Program, Shape, Step
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.generation.device_sampler import DeviceSampler
from tpuchat.engine.runtime.kv_cache import KVCache, copy_states

_EAGER_CHUNK = 256
_NOT_READ_YET = -1  # Stands among the cache's tokens for one that only the device knows so far.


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
        self._model = model
        self._position = backend.zeros((), torch.long)
        self._input_ids: dict[int, Tensor] = {}  # One buffer [1, tokens] for each number of tokens.

    # Launching steps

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

    def decode(self, token: int | None) -> Decoded:
        """Feed one token. None stands for the one that the last step sampled, which the host need not know yet."""
        return Decoded(*self.launch(self._decode_shape(), None if token is None else [token]))

    def verify_shape(self) -> Shape | None:
        """The shape that checks a draft, if it has been compiled and the cache has room for it."""
        room = self.context - len(self.cache.tokens)
        return next((shape for shape in self.programs if shape.kind == "verify" and shape.tokens <= room), None)

    def launch(self, shape: Shape, ids: list[int] | None, program: Program | None = None) -> tuple[Tensor, ...]:
        """Launch one step on `ids`, padded to its shape, or with None on the inputs that the last step left."""
        cache = self.cache
        if ids is not None:
            self._input_buffer(shape).copy_(torch.tensor([ids + [0] * (shape.tokens - len(ids))]))
            self._position.copy_(torch.tensor(len(cache.tokens)))
        if self._samples_in(shape):
            cache.before_last_step.length = len(cache.tokens)
        cache.tokens += ids or [_NOT_READ_YET]
        program = program or self.programs.get(shape) or self.eager_program(shape)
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
        return next((shape for shape in chunks if 2 * shape.tokens >= remaining), chunks[-1])

    def _decode_shape(self) -> Shape:
        """The compiled shape with the shortest span that covers the cache, or else an eager one that just fits."""
        needed = len(self.cache.tokens) + 1
        fitting = (shape for shape in self.programs if shape.kind == "decode" and shape.span >= needed)
        return min(fitting, default=Shape("decode", 1, needed))

    def _samples_in(self, shape: Shape) -> bool:
        return shape.kind == "decode" and self.sampler is not None

    def _input_buffer(self, shape: Shape) -> Tensor:
        if shape.tokens not in self._input_ids:
            self._input_ids[shape.tokens] = self.backend.zeros((1, shape.tokens), torch.long)
        return self._input_ids[shape.tokens]

    # Building programs

    def shapes(self) -> list[Shape]:
        """The shapes to compile, most useful first. The first prefill and decode shapes can serve any reply."""
        backend, context = self.backend, self.context
        prefill = [Shape("prefill", chunk, context) for chunk in prefill_chunks(backend, context)]
        decode = [Shape("decode", 1, span) for span in backend.decode_spans(context)]
        can_draft = backend.draft_tokens and not self.cache.is_recurrent  # A wrong guess has to be taken back.
        verify = [Shape("verify", 1 + backend.draft_tokens, context)] if can_draft else []
        return [*prefill[:1], *decode, *prefill[1:], *verify]

    def eager_program(self, shape: Shape) -> Program:
        forward = partial(self._forward, shape, self._input_buffer(shape))
        return self._then_sample(forward, shape, partial(self._sample, by_sorting=True))

    def plain_program(self, shape: Shape) -> Program:
        """The model as it is under torch.compile, and then the sampler as a program of its own."""
        forward = partial(self._forward, shape, self._input_buffer(shape))
        compiled = self.backend.compile_plain_step(self._step(shape, forward))
        return self._then_sample(compiled, shape, partial(self.backend.compile(self._sample), by_sorting=True))

    def fast_program(self, shape: Shape, group: ControlGroup) -> Program:
        """The model and the sampler as one program, with all of the backend's optimizations."""
        forward = partial(self._forward, shape, self._input_buffer(shape))
        whole = self._then_sample(forward, shape, partial(self._sample, by_sorting=False))
        return self.backend.compile_fast_step(self._step(shape, whole), group)

    def _then_sample(self, forward: Program, shape: Shape, sample: Callable[[Tensor, Tensor], Tensor]) -> Program:
        """Follow a decode step with `sample`, on a backend that samples on the device."""
        if not self._samples_in(shape):
            return forward
        input_ids = self._input_buffer(shape)

        def forward_and_sample() -> tuple[Tensor, ...]:
            [logits] = forward()
            return logits, sample(logits, input_ids)

        return forward_and_sample

    def _step(self, shape: Shape, run: Program) -> Step:
        cache, input_ids = self.cache, self._input_buffer(shape)
        constants, state = [], list(cache.states)
        if self._samples_in(shape):
            constants += [self.sampler.params, self.sampler.uniforms]
            state += [*cache.before_last_step.states, self.sampler.seen, input_ids, self._position]
        return Step(
            shape=shape,
            run=run,
            model=self._model,
            input_ids=input_ids,
            position=self._position,
            constants=constants,
            kv_buffers=cache.kv_buffers,
            state=state,
            scratch=cache.offsets,
        )

    # What the programs compute

    def _forward(self, shape: Shape, input_ids: Tensor) -> tuple[Tensor, ...]:
        """Return the float32 logits [vocabulary] after each token. Prefill returns only the position it reached."""
        cache = self.cache
        if self._samples_in(shape):
            copy_states(cache.before_last_step.states, cache.states)
        for offset in cache.offsets:
            offset.copy_(self._position)
        cache.for_model.span = shape.span
        # transformers has no way to ask for no logits, so prefill asks for one row, which a compiler then leaves out.
        rows = 1 if shape.kind == "prefill" else shape.tokens
        logits = self._model(input_ids=input_ids, cache=cache.for_model, use_cache=True, logits_to_keep=rows).logits
        if shape.kind == "prefill":
            return (self._position + shape.tokens,)
        by_token: tuple[Tensor, ...] = logits[0].float().unbind()
        # torch.compile makes a returned view again outside the program, which on a TPU would be another program.
        return tuple(row.clone() for row in by_token) if self.backend.compiles_eager_ops else by_token

    def _sample(self, logits: Tensor, input_ids: Tensor, by_sorting: bool) -> Tensor:
        """Sample a token and make it the input of the next decode step. Returns the summary for the host."""
        assert self.sampler is not None
        token, summary = self.sampler.sample(logits, self._position, by_sorting)
        input_ids.copy_(token[None])
        self._position.add_(1)
        return summary
