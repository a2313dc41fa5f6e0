"""Our attention and experts for one token give each model's own logits, and step aside where they could not."""

import pytest
import torch
from transformers import DynamicCache

from tests.support import tiny
from tpuchat.engine.backends import active_experts, grouped_attention
from tpuchat.engine.backends.grouped_attention import GroupedAttention
from tpuchat.engine.runtime.span_cache import SpanCache, empty_layers


def logits_of_more_tokens(model, tokens=1):
    cache = SpanCache(layers=empty_layers(model.config, 16))
    cache.span = 16
    model(input_ids=torch.tensor([tiny.ids(12)]), cache=cache)
    return lambda: model(input_ids=torch.tensor([tiny.ids(tokens)]), cache=cache).logits


def counting_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),
        ("gemma3", {}),  # A window.
        ("gemma2", {"attn_logit_softcapping": 0.5}),
        ("gpt_oss", {}),  # Sinks.
        ("deepseek_v3", {}),  # Latent attention, whose keys and values differ in size.
        ("gpt2", {}),
    ],
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_grouped_attention_is_used_and_gives_the_models_logits(kind, changes, tokens, monkeypatch):
    model = tiny.model(kind, **changes)
    calls = counting_calls(monkeypatch, grouped_attention, "grouped_attention")
    own, ours = logits_of_more_tokens(model, tokens), logits_of_more_tokens(model, tokens)
    with GroupedAttention(model).installed():
        logits = ours()
    torch.testing.assert_close(logits, own(), atol=1e-4, rtol=1e-4)
    assert len(calls) == 2  # Once for each layer, and not after it was taken out again.


def test_an_argument_that_we_do_not_know_goes_to_the_models_own_attention():
    torch.manual_seed(0)
    attention, module = GroupedAttention(tiny.model("llama")), torch.nn.Identity()
    query, key, value, bias = torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, 5, 8), torch.randn(1, 2, 1, 5)
    output, _ = attention(module, query, key, value, torch.ones(1, 1, 1, 5, dtype=torch.bool), position_bias=bias)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)
    torch.testing.assert_close(output, expected)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_active_experts_are_used_and_give_the_models_logits(kind, monkeypatch):
    model, ids = tiny.model(kind), torch.tensor([[9]])
    for name, weight in model.named_parameters():
        if name.endswith("_proj_bias"):  # They start as zeros.
            weight.normal_()
    calls = counting_calls(monkeypatch, active_experts, "active_experts")
    with active_experts.installed(model):
        logits = model(input_ids=ids, cache=DynamicCache(config=model.config)).logits
    assert calls
    torch.testing.assert_close(logits, model(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
