"""The two ways to launch a reply's steps after its prompt: with the sampler on the device, or on the host."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from tpuchat.engine.backends.step import Shape
from tpuchat.engine.generation.outputs import LaunchedStep, Launches, finished_step
from tpuchat.engine.generation.sampling import Sample, unpack_summary
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.engine.runtime.model_runner import ModelRunner


class Decoder(Protocol):
    def decode(self, until: Callable[[], bool]) -> Launches:
        """Launch one or more steps of one token, and leave none in flight. Stop soon after `until` turns true."""

    def verify(self, shape: Shape, draft: list[int]) -> Iterator[Sample]:
        """Launch a step on the last token and `draft`, and return the sample that follows each of those tokens."""

    def restart(self) -> None:
        """Upload again what the sampler keeps on the device, because checking a new program overwrites it."""


class DeviceDecoder:
    """Each step samples a token and leaves it on the device for the next, so the next can be launched at once."""

    def __init__(self, runner: ModelRunner, sequence: Sequence) -> None:
        assert runner.sampler
        self._runner, self._sampler, self._sequence = runner, runner.sampler, sequence
        self._prompt = list(sequence.ids)
        self.restart()

    def restart(self) -> None:
        self._sampler.start(self._sequence.sampling, self._prompt, self._sequence.max_tokens)

    def decode(self, until: Callable[[], bool]) -> Launches:
        runner, sequence = self._runner, self._sequence
        self._update_seen()
        # Counting the steps here keeps one that is launched ahead from ever writing past the end of its span.
        steps = min(sequence.max_tokens - sequence.sampled_tokens, runner.longest_chat - len(runner.cache.tokens))
        for index in range(steps):
            if sequence.cancelled:
                return
            if index > 1 and until():  # By now a new token has been read.
                break
            summary = (runner.decode_sampled() if index else runner.decode(sequence.ids[-1])).summary
            assert summary is not None
            yield LaunchedStep(partial(self._read, runner.backend.start_fetch(summary)), can_overlap=True)
        yield finished_step()  # It cannot overlap, so the engine reads the step before it.

    def verify(self, shape: Shape, draft: list[int]) -> Iterator[Sample]:
        self._update_seen()
        summaries = self._runner.verify(shape, [self._sequence.ids[-1], *draft]).summaries
        assert summaries is not None
        return self._read(self._runner.backend.start_fetch(summaries))

    def _update_seen(self) -> None:
        """Upload the tokens for the repetition penalty, since a step that checks a draft does not update them."""
        sequence = self._sequence
        if sequence.sampled_tokens and sequence.sampling.repetition_penalty not in (None, 1):
            self._sampler.set_seen(sequence.ids)

    def _read(self, fetch: Callable[[], Tensor]) -> Iterator[Sample]:
        sequence, started = self._sequence, time.perf_counter()
        summaries = torch.atleast_2d(fetch())
        if sequence.sampled_tokens:
            sequence.waited_s = (sequence.waited_s or 0) + time.perf_counter() - started
        for summary in summaries:
            yield unpack_summary(summary, sequence.request.logprobs)


class HostDecoder:
    """Each step waits for the host to sample."""

    def __init__(self, runner: ModelRunner, sequence: Sequence) -> None:
        self._runner, self._sequence, self._sampler = runner, sequence, sequence.new_host_sampler()
        self._constrain = runner.constraints.for_reply(len(sequence.prompt.ids), sorted(sequence.eos_ids))

    def restart(self) -> None:
        """Nothing of the host's sampler is on the device."""

    def decode(self, until: Callable[[], bool]) -> Launches:
        yield finished_step(self._sample(self._runner.decode(self._sequence.ids[-1]).logits))

    def verify(self, shape: Shape, draft: list[int]) -> Iterator[Sample]:
        return map(self._sample, self._runner.verify(shape, [self._sequence.ids[-1], *draft]).logits)

    def _sample(self, logits: Tensor) -> Sample:
        return self._sampler.sample(self._constrain(self._sequence.ids, logits), raw_logits=logits)
