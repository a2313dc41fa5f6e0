"""What a generation config bans or favours holds in the static loop as it does in generate()."""

import pytest
import torch

from tests.support import backends, tiny
from tests.support.driving import refusal
from tests.support.loop import Loop

pytestmark = pytest.mark.usefixtures("fresh_compiler")
PROMPT = tiny.ids(20)


def model_with(**settings):
    model = tiny.model("llama")
    model.generation_config.update(**settings)
    return model


SETTINGS = {
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[1:4]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:1]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[2:4]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[plain[2:4], -50.0]]},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 1},
    "min_new_tokens": lambda plain: {"min_new_tokens": 6, "eos_token_id": plain[2]},
    "min_length": lambda plain: {"min_length": 26, "eos_token_id": plain[2]},
    "decay": lambda plain: {"exponential_decay_length_penalty": (3, 3.0), "eos_token_id": 1},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
def test_the_static_loop_gives_the_tokens_of_generate(name, on_device):
    plain = tiny.greedy(tiny.model("llama"), PROMPT, 30)
    settings = SETTINGS[name](plain)
    loop = Loop(model_with(**settings), *((backends.Padded(), "auto") if on_device else (backends.cpu(), "never")))
    reply = loop.reply(PROMPT, 30, eos_ids=[settings["eos_token_id"]] if "eos_token_id" in settings else [])
    assert loop.notices == []
    assert reply.token_ids == tiny.greedy(model_with(**settings), PROMPT, 30)
    assert reply.token_ids not in (plain, plain[:3])


def test_suppressed_tokens_leave_the_sampler_on_the_device_and_the_logprobs_the_models_own():
    [best] = tiny.greedy(tiny.model("llama"), PROMPT, 1)
    reply = Loop(model_with(suppress_tokens=[best]), backends.Padded(), "auto").reply(PROMPT, 3, logprobs=1)
    assert reply.timings.host_s_per_token is not None
    assert reply.logprobs[0].top[0].id == best != reply.token_ids[0]


def test_a_models_own_generate_chooses_the_tokens():
    model = tiny.model("llama")
    model.generate = lambda input_ids, max_new_tokens, **_: torch.cat([input_ids, input_ids[:, :max_new_tokens]], 1)
    loop = Loop(model, backends.cpu(), "never")
    assert "a generate() of its own" in loop.notices[0]
    assert loop.reply(PROMPT, 5).token_ids == PROMPT[:5]
    stopped_by_itself = loop.reply(PROMPT, 50)
    assert (stopped_by_itself.token_ids, stopped_by_itself.finish_reason) == (PROMPT, "length")


def test_dynamic_rope_compiles():
    def model():
        return tiny.model("llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0})

    loop = Loop(model(), backends.AsCuda())
    assert loop.notices == []
    assert loop.reply(PROMPT, 8).token_ids == tiny.greedy(model(), PROMPT, 8)


def test_a_weight_with_a_nan_is_named_at_the_start_and_in_each_refusal():
    model = tiny.model("llama")
    model.model.layers[1].mlp.up_proj.weight[3, 4] = torch.nan
    loop = Loop(model, backends.cpu(), "never")
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in loop.notices[0]
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in refusal(loop.reply, PROMPT, 3)
