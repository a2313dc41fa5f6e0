"""Faults that are planted in the loop are caught at start-up, although the real model is in bfloat16."""

import pytest
import torch
from transformers import AutoConfig

from tests.support import backends, tiny
from tests.support.driving import ROOT
from tests.support.loop import Loop, assert_tokens_are_transformers
from tests.sweep import architectures
from tpuchat.engine.backends import active_experts, grouped_attention
from tpuchat.engine.runtime import kv_cache, rehearsal, step_builder, twin
from tpuchat.engine.runtime.ring_cache import RingLayer

pytestmark = pytest.mark.usefixtures("fresh_compiler")
FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(autouse=True)
def no_remembered_verdicts(monkeypatch):
    monkeypatch.setattr(rehearsal, "_verdicts", {})


def notices_in_bfloat16(kind, **changes):
    model = tiny.model(kind, initializer_range=0.05, **changes).bfloat16()
    backend = backends.AsTpu()
    backend.has_exact_float32 = False
    return Loop(model, backend, "auto").notices


def a_ring_that_forgets_it_has_wrapped(monkeypatch):
    monkeypatch.setattr(RingLayer, "mask_sizes", lambda ring, _, span: (min(span, ring.max_cache_len), 0))


def positions_that_stop_growing(monkeypatch):
    def arguments(_):
        return lambda positions: {"position_ids": positions.clamp(max=45)[None]}

    monkeypatch.setattr(step_builder, "position_arguments", arguments)


def state_that_is_not_rewound(monkeypatch):
    def rewind(cache, length):
        del cache.tokens[length:]

    monkeypatch.setattr(kv_cache.KVCache, "rewind", rewind)


def attention_that_is_two_percent_too_sharp(monkeypatch):
    attend = grouped_attention.grouped_attention
    monkeypatch.setattr(grouped_attention, "grouped_attention", lambda query, *rest: attend(query * 1.02, *rest))


def experts_without_their_last_share(monkeypatch):
    mix = active_experts.active_experts
    monkeypatch.setattr(
        active_experts, "active_experts", lambda *given: mix(*given[:2], given[2][:, :1], given[3][:, :1])
    )


@pytest.mark.parametrize(
    ("kind", "changes", "plant", "outcome"),
    [
        ("gemma3", {"sliding_window": 4096}, a_ring_that_forgets_it_has_wrapped, "Using plain generate()"),
        ("llama", {}, positions_that_stop_growing, "Using plain generate()"),
        ("lfm2", {}, state_that_is_not_rewound, "Using plain generate()"),
        ("llama", {}, attention_that_is_two_percent_too_sharp, "The fast path is off"),
        ("qwen3_moe", {}, experts_without_their_last_share, "The fast path is off"),
    ],
)
def test_a_planted_fault_is_caught(kind, changes, plant, outcome, monkeypatch):
    assert notices_in_bfloat16(kind, **changes) == []
    rehearsal._verdicts.clear()
    plant(monkeypatch)
    [notice] = notices_in_bfloat16(kind, **changes)
    assert notice.startswith(f"{outcome}, because on a tiny copy of the model, the logits were")


def test_mamba_1_forgets_its_state_between_chunks_and_so_reads_a_token_at_a_time():
    def mamba():
        return tiny.model("mamba", state_size=4, initializer_range=0.1)

    loop = Loop(mamba(), backends.Padded())
    [notice] = loop.notices
    assert notice.startswith("Prompts are read one token at a time")
    assert [shape.kind for shape in loop.runner.programs] == ["decode"]
    assert_tokens_are_transformers(loop.play(), mamba())


def test_a_window_that_only_the_cache_applies_falls_back():
    model = tiny.model("moshi", sliding_window=300, ffn_dim=64)
    [notice] = Loop(model, backends.cpu(), "never").notices
    assert notice.startswith("Using plain generate(), because on a tiny copy")


def test_a_model_that_loops_over_its_layers_falls_back_and_says_so():
    model = architectures.tiny_model(
        AutoConfig.for_model("dory", num_hidden_layers=4, n_input_layers=1, n_output_layers=1)
    )
    [notice] = Loop(model, backends.cpu(), "never").notices
    assert notice.startswith("Using plain generate(), because it runs some layers in a loop")


def test_a_model_without_a_twin_is_served_with_a_notice(monkeypatch):
    monkeypatch.setattr(twin, "_MOST_PARAMETERS", 1)
    loop = Loop(tiny.model("llama"), backends.cpu(), "never")
    assert loop.runner
    assert loop.notices == ["No tiny copy of this model could be built, so the loop gets only a short check."]


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b", "glm-4-9b"])
def test_the_twin_of_a_real_model_is_tiny_and_keeps_its_heads(name):
    config, random_state = AutoConfig.from_pretrained(f"{FIXTURES}/{name}"), torch.get_rng_state()
    made = architectures.tiny_model(config)
    assert made.num_parameters() < 2_000_000
    assert made.dtype == torch.float32
    assert (made.config.num_attention_heads, made.config.num_key_value_heads) == (32, config.num_key_value_heads)
    assert torch.equal(torch.get_rng_state(), random_state)
