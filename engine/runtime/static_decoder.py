"""The steps of a reply in the static loop: prefill what the cache lacks, then decode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from tpuchat.engine.generation.device_sampler import DeviceSampler
from tpuchat.engine.generation.host_sampler import HostSampler
from tpuchat.engine.generation.outputs import LaunchedStep, Launches, PromptRead, finished_step
from tpuchat.engine.generation.prompt_lookup import PromptLookup
from tpuchat.engine.generation.sampling import Sample, unpack_summary
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.engine.runtime.model_runner import ModelRunner


@contextmanager
def decode(runner: ModelRunner, sequence: Sequence) -> Iterator[Launches]:
    """Give the steps of a reply. Afterwards the cache holds exactly the sequence, but for its last token."""
    try:
        yield _steps(runner, sequence)
    finally:
        runner.cache.commit(sequence.ids[:-1])


def _steps(runner: ModelRunner, sequence: Sequence) -> Launches:
    yield from _prefill(runner, sequence)
    if runner.sampler and sequence.sampling.watermark == "off":
        yield from _decode_on_device(runner, runner.sampler, sequence)
    else:
        yield from _decode_on_host(runner, sequence.new_host_sampler(), sequence)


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


def _decode_on_device(runner: ModelRunner, sampler: DeviceSampler, sequence: Sequence) -> Launches:
    """Each step samples a token and leaves it on the device for the next, so the next can be launched at once."""

    def read(fetch: Callable[[], Tensor]) -> list[Sample]:
        return [unpack_summary(fetch(), sequence.request.logprobs)]

    sampler.start(sequence.sampling, sequence.ids, sequence.max_tokens)
    # Counting the steps here keeps one that is launched ahead from ever writing past the end of the cache.
    for index in range(sequence.max_tokens):
        if sequence.cancelled:
            return
        summary = (runner.decode_sampled() if index else runner.decode(sequence.ids[-1])).summary
        assert summary is not None
        yield LaunchedStep(partial(read, runner.backend.start_fetch(summary)), can_overlap=True)


def _decode_on_host(runner: ModelRunner, sampler: HostSampler, sequence: Sequence) -> Launches:
    """Each step waits for the host to sample. Where the text repeats itself, one step checks several guessed tokens."""
    lookup = PromptLookup(sequence.ids, runner.backend.draft_tokens)

    def read_draft(rows: tuple[Tensor, ...], draft: list[int]) -> Iterator[Sample]:
        """Every token is sampled from its true logits. A right guess only means that the next ones are ready too."""
        for accepted, (logits, guess) in enumerate(zip(rows, [*draft, None], strict=True)):
            sample = sampler.sample(logits)
            yield sample
            if sample.token != guess:
                lookup.learn(accepted)
                runner.cache.rewind(len(sequence.ids) - 1)
                return
            sequence.accepted_tokens += 1

    while not sequence.cancelled:
        shape = runner.verify_shape() if sequence.sampling.drafting == "on" else None
        if shape and (draft := lookup.propose()):
            sequence.drafted_tokens += len(draft)
            yield LaunchedStep(partial(read_draft, runner.launch(shape, [sequence.ids[-1], *draft]), draft))
        else:
            yield finished_step(sampler.sample(runner.decode(sequence.ids[-1]).logits))
