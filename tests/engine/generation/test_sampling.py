"""The samplers draw from the distribution that transformers' own processors give."""

import random
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support import backends
from tests.support.driving import refusal
from tpuchat.engine.generation import threshold_search
from tpuchat.engine.generation.device_sampler import DeviceSampler
from tpuchat.engine.generation.host_sampler import HostSampler
from tpuchat.engine.generation.sampling import unpack_summary
from tpuchat.protocol.options import Sampling

PROMPT = [3, 7, 7, 20]
SETTINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.1, 0.7, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 5, 1000]),
    top_p=st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.5]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 1.3]),
    seed=st.integers(0, 999),
)


class OnDevice:
    """A DeviceSampler behind the interface of a HostSampler."""

    def __init__(self, by_sorting, sampling, prompt, alternatives):
        self.by_sorting, self.sampling, self.prompt, self.alternatives = by_sorting, sampling, prompt, alternatives
        self.sampler, self.position = None, torch.tensor(len(prompt) - 1)

    def sample(self, logits):
        if self.sampler is None:
            self.sampler = DeviceSampler(backends.AsCuda(), len(logits), context=2048)
            self.sampler.start(self.sampling, self.prompt, max_tokens=2000)
        token, summary = self.sampler.sample(logits, self.position, self.by_sorting)
        assert 0 <= token < len(logits)
        self.position += 1
        return unpack_summary(summary, self.alternatives)


SAMPLERS = {"host": HostSampler, "sorting": partial(OnDevice, True), "search": partial(OnDevice, False)}
either_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def random_logits(seed, size=40):
    return 2 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


def transformers_distribution(logits, sampling):
    processors = [
        RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        TemperatureLogitsWarper(sampling.temperature),
        *([TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ]
    return LogitsProcessorList(processors)(torch.tensor([PROMPT]), logits[None].clone())[0].softmax(0)


@either_sampler
@given(seed=st.integers(0, 999), sampling=SETTINGS)
def test_each_draw_lands_where_transformers_distribution_puts_it(make, seed, sampling):
    logits, sampler = random_logits(seed, 203), make(sampling, PROMPT, None)
    uniform = random.Random(sampling.seed).random()
    shares, ids = transformers_distribution(logits, sampling).sort(descending=True)
    place = ids.tolist().index(sampler.sample(logits).token)
    assert shares[place] > 0
    assert shares[:place].sum() - 1e-5 <= uniform <= shares[: place + 1].sum() + 1e-5


@given(seed=st.integers(0, 999), size=st.sampled_from([21, 128, 3000]), sampling=SETTINGS, greedy=st.booleans())
def test_the_samplers_agree_on_ties_zeros_and_banned_tokens(seed, size, sampling, greedy):
    logits = random_logits(seed, size).round()  # Like bfloat16 logits, only with far more ties. Some are minus zero.
    logits[::7] = -torch.inf
    samplers = [
        make(replace(sampling, temperature=0) if greedy else sampling, PROMPT, None) for make in SAMPLERS.values()
    ]
    on_host, by_sorting, by_search = ([sampler.sample(logits).token for _ in range(3)] for sampler in samplers)
    assert on_host == by_sorting == by_search


@given(seed=st.integers(0, 999), size=st.sampled_from([20, 129, 5000]))
def test_top_k_without_a_sort_of_everything(seed, size):
    values = random_logits(seed, size)
    top, ids = threshold_search.top_k(values, 20)
    assert (top.tolist(), ids.tolist()) == (values.topk(20).values.tolist(), values.topk(20).indices.tolist())


@either_sampler
def test_frequencies_agree_and_a_seed_repeats_them(make):
    logits, sampling = (
        random_logits(1),
        Sampling(temperature=1.5, top_k=8, top_p=0.95, min_p=0, repetition_penalty=1.0, seed=4),
    )
    first, second = (
        [sampler.sample(logits).token for _ in range(2000)] for sampler in (make(sampling, PROMPT, None) for _ in "ab")
    )
    assert first == second
    frequencies = torch.tensor(first).bincount(minlength=40) / len(first)
    assert (frequencies - transformers_distribution(logits, sampling)).abs().sum() < 0.1


@either_sampler
def test_the_penalty_covers_the_reply_so_far(make):
    sampler = make(Sampling(temperature=0, repetition_penalty=2), [0], None)
    assert [sampler.sample(torch.tensor([5.0, 4.0, 3.0, 1.0])).token for _ in range(3)] == [1, 2, 0]


@either_sampler
def test_logprobs_are_the_models_own_whatever_the_settings(make):
    logits = random_logits(2)
    token, logprobs = make(Sampling(temperature=0.3, top_k=2, repetition_penalty=2, seed=0), PROMPT, 5).sample(logits)
    expected = logits.log_softmax(0)
    assert logprobs.logprob == pytest.approx(float(expected[token]))
    assert [id for id, _ in logprobs.top] == expected.topk(5).indices.tolist()
    assert logprobs.entropy == pytest.approx(float(torch.distributions.Categorical(logits=logits).entropy()), rel=1e-5)


@either_sampler
def test_nan_is_an_error_and_never_a_token(make):
    assert "not a number" in refusal(make(Sampling(), PROMPT, None).sample, torch.full([40], torch.nan))
