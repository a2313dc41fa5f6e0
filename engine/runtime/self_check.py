"""Checking the very programs that replies will use against a plain forward pass of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Program, Shape
from tpuchat.engine.generation.host_sampler import HostSampler
from tpuchat.engine.generation.sampling import Sample, unpack_summary
from tpuchat.engine.runtime.cache_layout import ExampleCache, fill_example_cache
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.shapes import prefill_chunks
from tpuchat.protocol.options import MAX_ALTERNATIVES, Sampling

# GPT-2's logits all lie near -100, where merely rounding them to bfloat16 is a large share of their spread.
MIN_SPREAD_IN_16_BITS = 0.05
_CHECKED_TOKENS = 6  # After a prompt, the logits of this many tokens are compared.
_EAGER_PROMPT_TOKENS = 6
_SAMPLED_TOKENS = 3
_SAMPLING = Sampling(temperature=2, top_k=40, top_p=0.95, min_p=0.001, repetition_penalty=1.3, seed=0)


class SelfCheck:
    """Compares a runner's programs with a plain forward pass.

    It looks for faults of compiling, such as a write to the cache that is lost, and has to forgive the rounding of the
    model's dtype. Subtler faults of the loop itself are for `rehearsal` to find.
    """

    def __init__(self, model: Any, backend: Backend, context: int) -> None:
        self._model = model
        self._vocabulary = model.config.get_text_config().vocab_size
        self._prompt_tokens = min(prefill_chunks(backend, context), default=_EAGER_PROMPT_TOKENS)
        is_exact = model.dtype == torch.float32 and backend.has_exact_float32
        self._tolerance, self._min_spread = (0.01, 0.0) if is_exact else (0.1, MIN_SPREAD_IN_16_BITS)
        self.reference_tokens = self._prompt_tokens + _CHECKED_TOKENS
        self.reference_ids = self._ids(self.reference_tokens)
        self.checked_positions = range(self._prompt_tokens, self.reference_tokens)
        self.reference_logits = torch.empty(0)  # [checked tokens, vocabulary]
        self._expected: dict[int, Tensor] = {}  # The same, by the length of the prompt.

    def run_reference(self) -> ExampleCache:
        """Compute the logits to compare with. Returns the dynamic cache that the model filled on the way."""
        cache, logits = fill_example_cache(self._model, self.reference_ids)
        self.reference_logits = logits.cpu()[0, -_CHECKED_TOKENS:].float()
        self._expected = {self._prompt_tokens: self.reference_logits}
        return cache

    def is_near_reference(self, logits: Tensor) -> bool:
        """Whether these are, but for rounding, the logits at the `checked_positions` of the `reference_ids`."""
        return self._typical_error(logits, self.reference_logits) <= self._tolerance

    def positions_written(self, shapes: list[Shape]) -> int:
        """How many positions at the start of the cache a check of these shapes writes over."""
        padded_draft = max((shape.tokens for shape in shapes if shape.kind == "verify"), default=0)
        return self._prompt_tokens_for(shapes) + max(_CHECKED_TOKENS, padded_draft)

    def expected_logits(self, runner: ModelRunner, shapes: list[Shape]) -> Tensor:
        """What a check of these shapes must get. It is kept, so calling this beforehand makes the check shorter.

        A reference pass at a new length would compile on a TPU, so for a longer chunk the checked programs give it.
        """
        prompt, checked = self._prompt_and_checked(shapes)
        if len(prompt) not in self._expected:
            self._expected[len(prompt)] = _logits(runner, prompt, checked)
        return self._expected[len(prompt)]

    def find_fault(self, runner: ModelRunner, new: dict[Shape, Program]) -> str | None:
        """Say what goes wrong when the runner uses the `new` programs, or return None. The cache must be empty."""
        prompt, checked = self._prompt_and_checked(list(new))
        expected = self.expected_logits(runner, list(new))
        # Fill the cache with other tokens, which a step will meet if it fails to write or reads past its end. The
        # programs that have been checked do this if there are any, so that a broken one cannot skip this write too.
        with _using(runner, runner.programs or new):
            _logits(runner, prompt[::-1], checked[::-1])
        # Every step runs whatever the earlier ones gave, or the other ranks of a group would be left in a collective.
        with _using(runner, new):
            errors = [self._typical_error(_logits(runner, prompt, checked), expected)]
            if any(shape.kind == "verify" for shape in new):  # Above, its few rows could be forgiven as rounding.
                errors.append(self._typical_error(_logits(runner, prompt, checked, all_as_draft=True), expected))
            sampling_fault = self._find_sampling_fault(runner, prompt, checked[0])
        if too_large := [error for error in errors if not error <= self._tolerance]:  # One may be NaN.
            return f"the logits of a step were {too_large[0]:.1%} away from a plain forward pass"
        return sampling_fault

    def _find_sampling_fault(self, runner: ModelRunner, prompt: list[int], first: int) -> str | None:
        """Let the device sample and feed itself from the token `first` on, then take its tokens through the host."""
        if not runner.sampler:
            return None
        _prefill(runner, prompt)
        runner.sampler.start(_SAMPLING, [*prompt, first], _SAMPLED_TOKENS)
        self_fed, summaries = [], []
        for index in range(_SAMPLED_TOKENS):
            logits, summary = runner.decode_sampled() if index else runner.decode(first)
            assert summary is not None
            self_fed.append(logits.cpu().clone())
            summaries.append(summary.cpu().clone())
        tokens = [int(summary[0].nan_to_num()) % self._vocabulary for summary in summaries]
        fed = [first, *tokens[:-1]]
        host_fed = _logits(runner, prompt, fed)
        draft_agrees = _draft_is_sampled_as_on_the_host(runner, prompt, fed)

        if not (draft_agrees and _host_agrees(runner, prompt, fed, self_fed, summaries)):
            return "the device and the host sampled differently from the same logits"
        if not self._typical_error(torch.stack(self_fed), host_fed) <= self._tolerance:
            return "a step did not hand its token and position on to the next one"
        return None

    def _typical_error(self, logits: Tensor, expected: Tensor) -> float:
        """The worst error but for a third of the tokens, since rounding may send a token to another expert."""
        return float(relative_errors(logits, expected, self._min_spread).quantile(0.6, interpolation="nearest"))

    def _prompt_and_checked(self, shapes: list[Shape]) -> tuple[list[int], list[int]]:
        ids = self._ids(self._prompt_tokens_for(shapes) + _CHECKED_TOKENS)
        return ids[:-_CHECKED_TOKENS], ids[-_CHECKED_TOKENS:]

    def _prompt_tokens_for(self, shapes: list[Shape]) -> int:
        return max((shape.tokens for shape in shapes if shape.kind == "prefill"), default=self._prompt_tokens)

    def _ids(self, count: int) -> list[int]:
        return [(97 + 31 * index) % self._vocabulary for index in range(count)]


def relative_errors(logits: Tensor, expected: Tensor, min_spread: float = 0.0) -> Tensor:
    """How far each row of `logits` is from the expected one, as a share of that row's own spread.

    The spread is the row's norm after centering. It counts as at least `min_spread` times the norm before centering.
    """
    least_spread = min_spread * expected.norm(dim=-1) + 1e-9
    logits, expected = (rows - rows.mean(-1, keepdim=True) for rows in (logits, expected))
    errors: Tensor = (logits - expected).norm(dim=-1) / expected.norm(dim=-1).maximum(least_spread)
    return errors


@contextmanager
def _using(runner: ModelRunner, new: dict[Shape, Program]) -> Iterator[None]:
    """Leave the runner no other programs of the same kinds, so that it has to use the new ones."""
    before, new_kinds = runner.programs, {shape.kind for shape in new}
    hidden_kinds = new_kinds | {"verify"}  # Or `_logits` would use it in place of the decode program under test.
    runner.programs = {shape: program for shape, program in before.items() if shape.kind not in hidden_kinds} | new
    try:
        yield
    finally:
        runner.programs = before


def _prefill(runner: ModelRunner, ids: list[int]) -> None:
    runner.cache.keep_prefix_of(ids)
    for _ in runner.prefill(ids):
        pass


def _logits(runner: ModelRunner, prompt: list[int], checked: list[int], all_as_draft: bool = False) -> Tensor:
    """Feed `prompt`, and return the logits after each of `checked`: [tokens, vocabulary]."""
    _prefill(runner, prompt)
    rows: list[Tensor] = []
    if shape := runner.verify_shape():  # If it takes only the first half, the rest depend on what it has written.
        drafted = checked[: shape.tokens if all_as_draft else len(checked) // 2]
        rows += [row.cpu().clone() for row in runner.verify(shape, drafted).logits]
    rows += [runner.decode(token).logits.cpu().clone() for token in checked[len(rows) :]]
    return torch.stack(rows)


def _draft_is_sampled_as_on_the_host(runner: ModelRunner, prompt: list[int], fed: list[int]) -> bool:
    _prefill(runner, prompt)
    if not (runner.sampler and (shape := runner.verify_shape())):
        return True
    runner.sampler.set_seen([*prompt, fed[0]])
    logits, summaries = runner.verify(shape, fed)
    assert summaries is not None
    return _host_agrees(runner, prompt, fed, [row.cpu() for row in logits], list(summaries.cpu()[: len(fed)]))


def _host_agrees(
    runner: ModelRunner, prompt: list[int], fed: list[int], logits: list[Tensor], summaries: list[Tensor]
) -> bool:
    """Whether the host samples what the device did, from the same logits after each of the tokens `fed`."""
    host_sampler = HostSampler(_SAMPLING, [*prompt, fed[0]], MAX_ALTERNATIVES)
    suppressed = [id for id in runner.constraints.suppressed_ids if id < len(logits[0])]
    for row, summary, next_fed in zip(logits, summaries, [*fed[1:], None], strict=True):
        if row.isnan().any() or not summary.isfinite().all():
            return False
        sample = host_sampler.sample(row.index_fill(0, torch.tensor(suppressed, dtype=torch.long), -torch.inf), row)
        if not _is_same(unpack_summary(summary, MAX_ALTERNATIVES), sample):
            return False
        if sample.token != next_fed:  # From here on, the two have seen different tokens.
            break
    return True


def _is_same(one: Sample, other: Sample) -> bool:
    """The ids of the alternatives are not compared, since tied ones may come in either order."""
    assert one.logprobs and other.logprobs  # noqa: PT018
    pairs = zip(one.logprobs.top, other.logprobs.top, strict=True)
    return one.token == other.token and all(abs(ours - theirs) < 0.01 for (_, ours), (_, theirs) in pairs)
