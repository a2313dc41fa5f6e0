"""The steps of a reply in the static loop: prefill what the cache lacks, then decode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from tpuchat.engine.generation.outputs import LaunchedStep, Launches, PromptRead, finished_step
from tpuchat.engine.generation.prompt_lookup import PromptLookup
from tpuchat.engine.generation.sampling import Sample
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.engine.runtime.decoders import Decoder, DeviceDecoder, HostDecoder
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
    needs_the_host = sequence.needs_host_sampler or runner.constraints.need_the_host
    on_device = runner.sampler is not None and not needs_the_host
    decoder: Decoder = DeviceDecoder(runner, sequence) if on_device else HostDecoder(runner, sequence)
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
