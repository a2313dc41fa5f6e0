"""What each step computes, and the three ways to make a program of it: eager, plain and fast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Compilation, Program, Shape, StepSpec
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.generation.device_sampler import DeviceSampler
from tpuchat.engine.runtime.kv_cache import KVCache, copy_tensors
from tpuchat.engine.runtime.support import position_arguments


class StepBuilder:
    """Owns the tensors that programs read their inputs from, which the runner fills in before a launch."""

    def __init__(self, model: Any, cache: KVCache, backend: Backend, sampler: DeviceSampler | None) -> None:
        self.position = backend.zeros((), torch.long)  # Of the first token that a step feeds.
        self._model, self._cache, self._backend, self._sampler = model, cache, backend, sampler
        self._input_ids: dict[int, Tensor] = {}
        self._positions = position_arguments(model)

    def input_ids(self, shape: Shape) -> Tensor:
        """The buffer [1, tokens] that all programs with this many tokens read."""
        if shape.tokens not in self._input_ids:
            self._input_ids[shape.tokens] = self._backend.zeros((1, shape.tokens), torch.long)
        return self._input_ids[shape.tokens]

    def feeds_itself(self, shape: Shape) -> bool:
        """Whether a step of this shape samples its token and makes it the input of the next."""
        return shape.kind == "decode" and self._sampler is not None

    def eager_program(self, shape: Shape) -> Program:
        forward = partial(self._forward, shape, self.input_ids(shape))
        return self._then_sample(forward, shape, partial(self._sample, by_sorting=True))

    def compile_plain(self, shape: Shape) -> Compilation:
        """The model as it is under torch.compile, and then the sampler as a program of its own."""
        forward = partial(self._forward, shape, self.input_ids(shape))
        compilation = self._backend.compile_plain_step(self._spec(shape, forward))
        sample = partial(self._backend.compile(self._sample), by_sorting=True)
        return compilation._replace(finish=lambda: self._then_sample(compilation.finish(), shape, sample))

    def compile_fast(self, shape: Shape, group: ControlGroup) -> Compilation:
        """The model and the sampler as one program, with all of the backend's optimizations."""
        forward = partial(self._forward, shape, self.input_ids(shape))
        whole = self._then_sample(forward, shape, partial(self._sample, by_sorting=False))
        return self._backend.compile_fast_step(self._spec(shape, whole), group)

    def _then_sample(self, forward: Program, shape: Shape, sample: Callable[..., Tensor]) -> Program:
        """Follow a step that has logits with `sample`, on a backend that samples on the device."""
        if self._sampler is None or shape.kind == "prefill":
            return forward
        input_ids = self.input_ids(shape)

        def forward_and_sample() -> tuple[Tensor, ...]:
            logits = forward()
            return *logits, sample(logits, input_ids)

        return forward_and_sample

    def _spec(self, shape: Shape, run: Program) -> StepSpec:
        cache, input_ids = self._cache, self.input_ids(shape)
        constants, state = [], list(cache.states)
        if self._sampler is not None and shape.kind != "prefill":
            constants += self._sampler.inputs
        if self._sampler is not None and self.feeds_itself(shape):
            state += [*cache.before_last_step.states, self._sampler.seen, input_ids, self.position]
        return StepSpec(
            shape=shape,
            run=run,
            model=self._model,
            input_ids=input_ids,
            position=self.position,
            constants=constants,
            kv_buffers=cache.kv_buffers,
            state=state,
            scratch=cache.offsets,
        )

    def _forward(self, shape: Shape, input_ids: Tensor) -> tuple[Tensor, ...]:
        """Return the float32 logits [vocabulary] after each token. Prefill returns only the position it reached."""
        cache = self._cache
        if self.feeds_itself(shape):
            copy_tensors(cache.before_last_step.states, cache.states)
        for offset in cache.offsets:
            offset.copy_(self.position)
        cache.for_model.set_span(shape.span)
        # transformers has no way to ask for no logits, so prefill asks for one row, which a compiler then leaves out.
        rows = 1 if shape.kind == "prefill" else shape.tokens
        positions = self._positions(self.position + torch.arange(shape.tokens, device=input_ids.device))
        output = self._model(
            input_ids=input_ids, cache=cache.for_model, use_cache=True, logits_to_keep=rows, **positions
        )
        if shape.kind == "prefill":
            return (self.position + shape.tokens,)
        by_token: tuple[Tensor, ...] = output.logits[0, -rows:].float().unbind()
        # torch.compile makes a returned view again outside the program, which on a TPU would be another program.
        return tuple(row.clone() for row in by_token) if self._backend.compiles_eager_ops else by_token

    def _sample(self, logits: tuple[Tensor, ...], input_ids: Tensor, by_sorting: bool) -> Tensor:
        """Sample after each token, and return the summaries for the host. A decode step also feeds the next one."""
        assert self._sampler is not None
        if len(logits) > 1:
            return self._sampler.sample_draft(torch.stack(logits), input_ids[0], self.position, by_sorting)
        token, summary = self._sampler.sample(logits[0], self.position, by_sorting)
        input_ids.copy_(token[None])
        self.position.add_(1)
        return summary
