"""The static loop gives generate()'s tokens, reuses its cache, and never compiles after warm-up."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import backends, tiny
from tests.support.loop import Loop, assert_tokens_are_transformers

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


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.05, "seed": 3}])
def test_drafted_tokens_change_nothing_but_the_number_of_steps(sampling):
    def repetitive():
        return tiny.model("llama", initializer_range=0.02, vocab_size=8)

    plain = Loop(repetitive(), backends.cpu(), "never").reply([1, 2, 3], 150, **sampling)
    drafted = Loop(repetitive(), backends.cpu(compiler="eager")).reply([1, 2, 3], 150, **sampling)
    assert drafted.token_ids == plain.token_ids
    assert 0 < drafted.timings.accepted_tokens <= drafted.timings.drafted_tokens


def test_the_text_side_of_a_multimodal_model():
    def multimodal():
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model("gemma3", text_config=tiny.config("gemma3"), vision_config=vision)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()

    loop = Loop(multimodal(), backends.cpu(compiler="eager"))
    assert_tokens_are_transformers(loop.play_without_compiling(), multimodal())
