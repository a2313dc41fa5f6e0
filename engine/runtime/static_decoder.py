"""The steps of a reply in the static loop: prefill what the cache lacks, then decode."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tpuchat.engine.backends.step import Shape
from tpuchat.engine.generation.outputs import LaunchedStep, Launches, PromptRead, finished_step
from tpuchat.engine.generation.prompt_lookup import PromptLookup
from tpuchat.engine.generation.sampling import Sample, unpack_summary
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.warmup import Warmup


@contextmanager
def decode(warmup: Warmup, sequence: Sequence) -> Iterator[Launches]:
    """Give the steps of a reply. Afterwards the cache holds exactly the sequence, but for its last token."""
    assert warmup.runner
    try:
        yield _steps(warmup, warmup.runner, sequence)
    finally:
        warmup.runner.cache.commit(sequence.ids[:-1])


def _steps(warmup: Warmup, runner: ModelRunner, sequence: Sequence) -> Launches:
    warmup.compile_up_to(len(sequence.ids))
    yield from _prefill(runner, sequence)
    on_device = runner.sampler is not None and sequence.sampling.watermark == "off"
    decoder = DeviceDecoder(runner, sequence) if on_device else HostDecoder(runner, sequence)
    lookup = PromptLookup(sequence.ids, runner.draft_tokens)

    def propose() -> list[int]:
        return lookup.propose() if sequence.sampling.drafting == "on" and runner.verify_shape() else []

    def accept(samples: Iterator[Sample], draft: list[int]) -> Iterator[Sample]:
        """Yield samples up to the first that differs from the draft, then drop the rejected tokens from the cache."""
        for accepted, (sample, guess) in enumerate(zip(samples, [*draft, None], strict=True)):
            yield sample
            if sample.token != guess:
                lookup.learn(accepted)
                runner.cache.rewind(len(sequence.ids) - 1)
                return
            sequence.accepted_tokens += 1

    while not sequence.cancelled:  # No step is in flight here, so the host knows every token.
        if len(sequence.ids) > runner.longest_chat:
            runner.cache.commit(sequence.ids[:-1])
            warmup.compile_up_to(len(sequence.ids))
            for _ in runner.prefill(sequence.ids[:-1]):  # If a compile failed, the cache was emptied.
                pass
            decoder.restart()
        if (draft := propose()) and (shape := runner.verify_shape()):
            sequence.drafted_tokens += len(draft)
            yield LaunchedStep(partial(accept, decoder.verify(shape, draft), draft))
        else:
            yield from decoder.decode(until=lambda: bool(propose()))


def _prefill(runner: ModelRunner, sequence: Sequence) -> Launches:
    def read(wait: Callable[[], Tensor], tokens: int) -> list[PromptRead]:
        wait()  # Otherwise every chunk would be queued at once, and progress and cancelling would mean nothing.
        return [PromptRead(tokens)]

    cache, ids = runner.cache, sequence.ids[:-1]
    cache.keep_prefix_of(ids)
    yield finished_step(PromptRead(len(cache.tokens)))
    chunks = runner.prefill(ids, checkpoint_at=min(sequence.prompt.stable_prefix_len, len(ids)))
    while not sequence.cancelled and (marker := next(chunks, None)) is not None:
        wait = runner.backend.start_fetch(marker)
        yield LaunchedStep(partial(read, wait, len(cache.tokens)), can_overlap=runner.sampler is not None)


class DeviceDecoder:
    """Each step samples a token and leaves it on the device for the next, so the next can be launched at once."""

    def __init__(self, runner: ModelRunner, sequence: Sequence) -> None:
        assert runner.sampler
        self._runner, self._sampler, self._sequence = runner, runner.sampler, sequence
        self._prompt = list(sequence.ids)
        self.restart()

    def restart(self) -> None:
        """Upload the sampler's state. Checking a new program overwrites it."""
        self._sampler.start(self._sequence.sampling, self._prompt, self._sequence.max_tokens)

    def decode(self, until: Callable[[], bool]) -> Launches:
        """Launch steps ahead of the host until `until` is true, and then wait for the last of them."""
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
        yield finished_step()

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

    def restart(self) -> None:
        """Nothing of the host's sampler is on the device."""

    def decode(self, until: Callable[[], bool]) -> Launches:
        """Launch one step. `until` is not needed, since the caller looks for a draft after each."""
        yield finished_step(self._sampler.sample(self._runner.decode(self._sequence.ids[-1]).logits))

    def verify(self, shape: Shape, draft: list[int]) -> Iterator[Sample]:
        return map(self._sampler.sample, self._runner.verify(shape, [self._sequence.ids[-1], *draft]).logits)
