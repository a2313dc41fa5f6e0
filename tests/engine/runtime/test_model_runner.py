"""The static loop gives generate()'s tokens, reuses its cache, and never compiles after warm-up."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import backends, tiny
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.engine.generation.prompt_lookup import PromptLookup
from tpuchat.engine.runtime.model_runner import ModelRunner

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("padded", [False, True], ids=["eager", "padded"])
def test_tokens_are_transformers_and_only_new_tokens_are_prefilled(kind, padded):
    loop = Loop(tiny.model(kind), backends.Padded()) if padded else Loop(tiny.model(kind), backends.cpu(), "never")
    turns = loop.play_without_compiling()
    assert_tokens_are_transformers(turns, tiny.model(kind))
    # Recurrent state goes back to the last checkpoint, at a prompt's end, rather than to the edit itself.
    at_the_edit = 12 if loop.runner.cache.is_recurrent else 30
    assert [cached for *_, cached in turns] == [0, 22, 59, at_the_edit, 57, 0]


@pytest.mark.parametrize(("kind", "fast_path"), [("gemma2", True), ("lfm2", True), ("gemma3", False)])
def test_the_steps_of_a_gpu_give_the_same_tokens(kind, fast_path):
    loop = Loop(tiny.model(kind), backends.AsCuda(), fast_path=fast_path)
    assert_tokens_are_transformers(loop.play_without_compiling(), tiny.model(kind))
    kinds = ["decode"] if loop.runner.cache.is_recurrent else ["decode", "verify"]
    assert [(one.kind, one.graphs) for one in loop.compiles] == [(kind, 1 if fast_path else 2) for kind in kinds]


def test_a_reply_crosses_from_the_short_cache_span_to_the_long_one():
    loop = Loop(tiny.model("llama"), backends.Padded(), context=2048)
    assert [one.shape for one in loop.compiles if one.kind == "decode"] == ["1 × 2048", "1 × 1024"]
    assert loop.reply(tiny.ids(1020), 8).token_ids == tiny.greedy(tiny.model("llama"), tiny.ids(1020), 8)


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.05, "seed": 3},
        {"temperature": 0.03, "repetition_penalty": 1.1, "top_p": 0.9, "seed": 4},
        {"watermark": "green"},
    ],
)
@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
def test_drafted_tokens_change_nothing_but_the_number_of_steps(on_device, sampling):
    def repetitive():
        return tiny.model("llama", initializer_range=0.02, vocab_size=8)

    plain = Loop(repetitive(), backends.cpu(), "never").reply([1, 2, 3], 150, logprobs=2, **sampling)
    loop = Loop(repetitive(), backends.Padded() if on_device else backends.cpu(compiler="eager"))
    drafted = loop.reply([1, 2, 3], 150, logprobs=2, **sampling)
    assert drafted.token_ids == plain.token_ids
    assert [one.logprob for one in drafted.logprobs] == pytest.approx([one.logprob for one in plain.logprobs], abs=1e-4)
    assert 0 < drafted.timings.accepted_tokens <= drafted.timings.drafted_tokens
    assert loop.reply([1, 2, 3, *drafted.token_ids], 1).cached_tokens == 152


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_draft_of_new_tokens_is_penalized_on_the_device_as_on_the_host(fast_path, monkeypatch):
    """Prompt lookup drafts only tokens that have been seen, so here the drafts come from the reply itself."""
    prompt, sampling = tiny.ids(5), {"temperature": 2.0, "repetition_penalty": 5.0, "top_k": 20, "seed": 1}
    expected = Loop(tiny.model("llama"), backends.cpu(), "never").reply(prompt, 80, **sampling).token_ids

    def propose(lookup):
        done = len(lookup._ids) - len(prompt)
        return [*expected[done : done + 5], 0, 0] if done % 3 and done < 70 else []

    monkeypatch.setattr(PromptLookup, "propose", propose)
    reply = Loop(tiny.model("llama"), backends.Padded(), fast_path=fast_path).reply(prompt, 80, **sampling)
    assert reply.token_ids == expected
    assert reply.timings.accepted_tokens > 20


def test_a_mixture_of_experts_is_not_drafted_for_on_a_device():
    assert "verify" not in [shape.kind for shape in Loop(tiny.model("qwen3_moe"), backends.Padded()).runner.programs]


def test_a_chunk_of_the_prompt_reads_the_shortest_span_that_holds_it(monkeypatch):
    loop, shapes, run = Loop(tiny.model("llama"), backends.Padded(), context=16384), [], ModelRunner._run
    monkeypatch.setattr(ModelRunner, "_run", lambda *given: shapes.append(str(given[1])) or run(*given))
    assert loop.reply(tiny.ids(2060), 1).token_ids == tiny.greedy(tiny.model("llama"), tiny.ids(2060), 1)
    assert shapes == ["512 × 1024"] * 2 + ["512 × 4096"] * 2 + ["32 × 4096", "1 × 4096"]


def test_the_text_side_of_a_multimodal_model():
    def multimodal():
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model("gemma3", text_config=tiny.config("gemma3"), vision_config=vision)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()

    loop = Loop(multimodal(), backends.cpu(compiler="eager"))
    assert_tokens_are_transformers(loop.play_without_compiling(), multimodal())
