"""The samplers draw from the distribution that transformers' own processors give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.driving import refusal
from tpuchat.engine.generation.sampling import ChipSampler, Sampler, choose_on_chip
from tpuchat.protocol.options import Sampling

PROMPT = [3, 7, 7, 20]
SAMPLERS = {"host": Sampler, "chip": lambda *arguments: ChipSampler(choose_on_chip, *arguments)}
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
@given(
    seed=st.integers(0, 999),
    uniform=st.floats(0.001, 0.999),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.1, 0.7, 1.0, 3.0]),
        top_k=st.sampled_from([0, 1, 5, 1000]),
        top_p=st.sampled_from([0.01, 0.5, 0.9, 1.0]),
        min_p=st.sampled_from([0.0, 0.05, 0.5]),
        repetition_penalty=st.sampled_from([0.5, 1.0, 1.3]),
    ),
)
def test_each_draw_lands_where_transformers_distribution_puts_it(make, seed, uniform, sampling):
    logits, sampler = random_logits(seed, 203), make(sampling, PROMPT, None)
    sampler._random.random = lambda: uniform
    shares, ids = transformers_distribution(logits, sampling).sort(descending=True)
    place = ids.tolist().index(sampler.choose(logits).token)
    assert shares[place] > 0
    assert shares[:place].sum() - 1e-5 <= uniform <= shares[: place + 1].sum() + 1e-5


@either_sampler
def test_frequencies_agree_and_a_seed_repeats_them(make):
    logits, sampling = (
        random_logits(1),
        Sampling(temperature=1.5, top_k=8, top_p=0.95, min_p=0, repetition_penalty=1.0, seed=4),
    )
    first, second = (
        [sampler.choose(logits).token for _ in range(2000)] for sampler in (make(sampling, PROMPT, None) for _ in "ab")
    )
    assert first == second
    frequencies = torch.tensor(first).bincount(minlength=40) / len(first)
    assert (frequencies - transformers_distribution(logits, sampling)).abs().sum() < 0.1


@either_sampler
def test_the_penalty_covers_the_reply_so_far(make):
    sampler = make(Sampling(temperature=0, repetition_penalty=2), [0], None)
    assert [sampler.choose(torch.tensor([5.0, 4.0, 3.0, 1.0])).token for _ in range(3)] == [1, 2, 0]


@either_sampler
def test_odds_are_the_models_own_whatever_the_settings(make):
    logits = random_logits(2)
    token, odds = make(Sampling(temperature=0.3, top_k=2, repetition_penalty=2, seed=0), PROMPT, 5).choose(logits)
    expected = logits.log_softmax(0)
    assert odds.logprob == pytest.approx(float(expected[token]))
    assert [id for id, _ in odds.top] == expected.topk(5).indices.tolist()
    assert odds.entropy == pytest.approx(float(torch.distributions.Categorical(logits=logits).entropy()), rel=1e-5)


@either_sampler
def test_nan_is_an_error_and_never_a_token(make):
    assert "not a number" in refusal(make(Sampling(), PROMPT, None).choose, torch.full([40], torch.nan))
