"""The static loop gives generate()'s tokens, reuses its cache, and never compiles after warm-up."""

import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.engine.backends.base import POLICIES
from tpuchat.engine.backends.cpu import kernels
from tpuchat.engine.backends.cpu.bf16_linear import widen
from tpuchat.engine.backends.cpu.graph_capture import Tape
from tpuchat.protocol.options import Sampling

CPU = POLICIES["cpu"]
# The shapes and padding of a TPU and of a GPU, traced whole by Dynamo, but run here.
AS_TPU = dataclasses.replace(POLICIES["tpu"], backend="eager")
AS_CUDA = dataclasses.replace(POLICIES["cuda"], backend="eager", decode_options={})
TRACED_CPU = dataclasses.replace(CPU, backend="eager")


@pytest.fixture(autouse=True)
def fresh_compiler(shared_compile_cache):
    assert kernels.load(Path(shared_compile_cache))
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def play_without_compiling(loop):
    with torch.compiler.set_stance("fail_on_recompile"):
        turns = loop.play()
    assert loop.notices == []
    assert not any(one.unexpected for one in loop.compiles)
    return turns


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_eager_tokens_are_transformers_and_only_new_tokens_are_prefilled(kind):
    loop = Loop(tiny.model(kind), CPU, "never")
    turns = play_without_compiling(loop)
    assert_tokens_are_transformers(turns, tiny.model(kind))
    # Recurrent state goes back to the last checkpoint, at a prompt's end, rather than to the edit itself.
    at_the_edit = 12 if loop.runner.decoder.cache.is_recurrent else 30
    assert [cached for *_, cached in turns] == [0, 22, 59, at_the_edit, 57, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.REQUIRED_KINDS)
def test_inductor_tokens_are_transformers(kind):
    drafts = CPU.draft_tokens if kind == "qwen3_moe" else 0  # The second shape doubles the time.
    loop = Loop(tiny.model(kind), dataclasses.replace(CPU, draft_tokens=drafts))
    assert_tokens_are_transformers(play_without_compiling(loop), tiny.model(kind))
    assert loop.compiles[0].kind == "decode"
    assert loop.compiles[0].graphs >= 1


def test_one_compiled_layer_serves_all_layers():
    loop = Loop(tiny.model("llama", num_hidden_layers=5), TRACED_CPU)
    assert [(one.kind, one.graphs) for one in loop.compiles] == [("decode", 1), ("verify", 1)]


def test_the_shapes_of_a_gpu_give_the_same_tokens():
    assert_tokens_are_transformers(play_without_compiling(Loop(tiny.model("gemma3"), AS_CUDA)), tiny.model("gemma3"))


@pytest.mark.parametrize("kind", ["gpt2", "lfm2"])
def test_padding_never_runs_past_the_last_position(kind):
    model = tiny.model(kind, max_position_embeddings=70)
    loop = Loop(model, AS_TPU, context=70)
    for length in (60, 66, 69):
        assert loop.reply(tiny.ids(length), 70 - length).tokens == tiny.greedy(model, tiny.ids(length), 70 - length)


def test_a_reply_crosses_from_the_short_cache_span_to_the_long_one():
    loop = Loop(tiny.model("llama"), AS_TPU, context=2048)
    assert [one.shape for one in loop.compiles if one.kind == "decode"] == ["1 × 2048", "1 × 1024"]
    assert loop.reply(tiny.ids(1020), 8).tokens == tiny.greedy(tiny.model("llama"), tiny.ids(1020), 8)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_compiling_between_turns_keeps_the_cache(kind):
    loop = Loop(tiny.model(kind), TRACED_CPU, "auto")
    first = tiny.ids(20)
    second = first + loop.reply(first, 5).tokens + tiny.ids(4)
    assert loop.compiles == []
    while loop.runner.pending:
        loop.runner.compile_next()
    reply = loop.reply(second, 5)
    assert reply.cached >= 19
    assert reply.tokens == tiny.greedy(tiny.model(kind), second, 5)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.05, "seed": 3}])
def test_drafted_tokens_change_nothing_but_the_number_of_steps(sampling):
    def repetitive():
        return tiny.model("llama", initializer_range=0.02, vocab_size=8)

    plain = Loop(repetitive(), CPU, "never").reply([1, 2, 3], 150, **sampling)
    drafted = Loop(repetitive(), TRACED_CPU).reply([1, 2, 3], 150, **sampling)
    assert drafted.tokens == plain.tokens
    assert 0 < drafted.drafts.accepted <= drafted.drafts.drafted


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3"])
def test_bfloat16_weights_give_the_float32_models_tokens(kind):
    def rounded(keep_as):
        model = tiny.model(kind, tie_word_embeddings=kind == "qwen3")
        for weight in model.parameters():
            weight.data = weight.bfloat16().to(keep_as)
        return model

    narrow = rounded(torch.bfloat16)
    assert widen(narrow)
    assert narrow.lm_head.weight.dtype == torch.bfloat16
    assert_tokens_are_transformers(play_without_compiling(Loop(narrow, CPU, "never")), rounded(torch.float32))


def test_the_text_side_of_a_multimodal_model():
    def multimodal():
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model("gemma3", text_config=tiny.config("gemma3"), vision_config=vision)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()

    assert_tokens_are_transformers(play_without_compiling(Loop(multimodal(), TRACED_CPU)), multimodal())


def long_rope_model():
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40, **factors}
    return tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=40)


def banning_model():
    model = tiny.model("llama")
    model.generation_config.no_repeat_ngram_size = 1
    return model


def model_that_counts_its_own_positions():
    """Right under generate(), which passes positions, and wrong in a loop that leaves them to the model."""
    model = tiny.model("llama")

    def restart_positions(_, args, kwargs):
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = torch.arange(kwargs["input_ids"].shape[1])[None]

    model.model.register_forward_pre_hook(restart_positions, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (long_rope_model, "positions are rescaled past 40"),
        (banning_model, "no_repeat_ngram_size"),
        (model_that_counts_its_own_positions, "away from a plain forward pass"),
        (lambda: tiny.model("openai-gpt", max_position_embeddings=512), "standard cache"),
    ],
)
def test_a_model_that_the_loop_cannot_serve_falls_back_with_a_notice(make, why):
    loop = Loop(make(), CPU, "never")
    [notice] = loop.notices
    assert "plain generate()" in notice
    assert why in notice
    assert loop.reply(tiny.ids(36), 10).tokens == tiny.greedy(make(), tiny.ids(36), 10)


def test_with_no_compiler_it_runs_eagerly_and_says_so(monkeypatch):
    monkeypatch.setitem(os.environ, "CXX", "no-such-compiler")
    monkeypatch.setattr(kernels, "loaded", False)
    loop = Loop(tiny.model("llama"), CPU)
    assert "no C++ compiler" in loop.notices[0]
    assert loop.compiles == []
    assert_tokens_are_transformers(loop.play(), tiny.model("llama"))


def test_a_compile_after_warm_up_is_flagged_with_the_guard_that_failed():
    model = tiny.model("llama")
    loop = Loop(model, AS_CUDA)
    model.model.norm.variance_epsilon *= 2
    loop.reply(tiny.ids(5), 3)
    late = loop.compiles[-1]
    assert late.unexpected
    assert "variance_epsilon" in late.reason
    assert late.seconds > 0


@pytest.mark.slow
def test_compiled_layers_are_replayed_without_dynamo_unless_the_replay_is_wrong(monkeypatch):
    plays = []
    monkeypatch.setattr(Tape, "play", lambda tape, play=Tape.play: plays.append(play(tape)))
    expected = tiny.greedy(tiny.model("gemma3"), [9, 10], 12)
    loop = Loop(tiny.model("gemma3"), dataclasses.replace(CPU, draft_tokens=0))
    plays.clear()
    assert loop.reply([9, 10], 12).tokens == expected
    assert len(plays) == 2 * 11

    monkeypatch.setattr(
        "tpuchat.engine.backends.cpu.graph_capture._inductor_kernels", list
    )  # As if an upgrade had moved them.
    loop = Loop(tiny.model("gemma3"), dataclasses.replace(CPU, draft_tokens=0))
    plays.clear()
    assert loop.reply([9, 10], 12).tokens == expected
    assert plays == []


@given(st.integers(1, 80), st.integers(1, 100), st.integers(1, 40))
def test_the_linear_kernel_at_any_size(tokens, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs).bfloat16()
    torch.testing.assert_close(torch.ops.tpuchat.linear(x, weight), x @ weight.float().T, atol=1e-4, rtol=1e-4)


def test_in_the_fallback_odds_are_still_the_models_own():
    loop, prompt, odds = Loop(banning_model(), CPU, "never"), tiny.ids(36), []
    sampler = loop.runner.sampler(Sampling(), prompt, 1)
    driver = SimpleNamespace(prefilling=lambda *_: True, choose=lambda *logits: odds.append(sampler.choose(*logits)))
    loop.runner.run(prompt, 0, driver)
    assert odds[0].odds.logprob == pytest.approx(float(tiny.logprobs(tiny.model("llama"), prompt)[odds[0].token]))
