"""The CPU backend: its kernels, its one compiled layer, and its graph capture."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import backends, tiny
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.engine.backends.cpu import graph_capture, kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.REQUIRED_KINDS)
def test_inductor_tokens_are_transformers(kind):
    drafts = {} if kind == "qwen3_moe" else {"draft_tokens": 0}  # The second shape doubles the time.
    loop = Loop(tiny.model(kind), backends.cpu(**drafts))
    assert_tokens_are_transformers(loop.play_without_compiling(), tiny.model(kind))
    assert loop.compiles[0].kind == "decode"
    assert loop.compiles[0].graphs >= 1


def test_one_compiled_layer_serves_all_layers():
    loop = Loop(tiny.model("llama", num_hidden_layers=5), backends.cpu(compiler="eager"))
    assert [(one.kind, one.graphs) for one in loop.compiles] == [("decode", 1), ("verify", 1)]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3"])
def test_bfloat16_weights_give_the_float32_models_tokens(kind):
    def rounded(keep_as):
        model = tiny.model(kind, tie_word_embeddings=kind == "qwen3")
        for weight in model.parameters():
            weight.data = weight.bfloat16().to(keep_as)
        return model

    narrow, backend = rounded(torch.bfloat16), backends.cpu()
    assert backend.widen_bfloat16(narrow)
    assert narrow.lm_head.weight.dtype == torch.bfloat16
    assert_tokens_are_transformers(Loop(narrow, backend, "never").play_without_compiling(), rounded(torch.float32))


def test_with_no_compiler_it_runs_eagerly_and_says_so(monkeypatch):
    backend = backends.cpu()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(kernels, "loaded", False)
    loop = Loop(tiny.model("llama"), backend)
    assert "no C++ compiler" in loop.notices[0]
    assert loop.compiles == []
    assert_tokens_are_transformers(loop.play(), tiny.model("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "lfm2"])
def test_a_step_is_replayed_without_the_models_python_unless_the_graph_is_wrong(kind, monkeypatch):
    def forward_passes_for_a_reply(**options):
        model, passes = tiny.model(kind), []
        loop = Loop(model, backends.cpu(draft_tokens=0), **options)
        model.register_forward_pre_hook(lambda *_: passes.append(1))
        assert loop.reply([9], 12).token_ids == tiny.greedy(tiny.model(kind), [9], 12)
        return len(passes)

    assert forward_passes_for_a_reply() == 0
    assert forward_passes_for_a_reply(fast_path=False) == 12
    monkeypatch.setattr(graph_capture, "_inductor_kernels", list)  # As if an upgrade had moved them.
    assert forward_passes_for_a_reply() == 12


@given(tokens=st.integers(1, 80), inputs=st.integers(1, 100), outputs=st.integers(1, 40))
def test_the_linear_kernel_at_any_size(tokens, inputs, outputs):
    assert kernels.load()
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs).bfloat16()
    torch.testing.assert_close(torch.ops.tpuchat.linear(x, weight), x @ weight.float().T, atol=1e-4, rtol=1e-4)


def test_the_kernels_give_the_same_bits_every_time_on_more_threads_than_cores():
    assert kernels.load()
    torch.manual_seed(0)
    x, weight = torch.randn(1, 96), torch.randn(203, 96).bfloat16()
    query, (keys, values) = torch.randn(1, 1, 6, 16), torch.randn(2, 1, 2, 700, 16)
    visible = (torch.arange(700) < 650).view(1, 1, 1, 700)
    attended = torch.nn.functional.scaled_dot_product_attention(
        query.transpose(1, 2), keys, values, visible, scale=0.25, enable_gqa=True
    )

    def run():
        return torch.ops.tpuchat.linear(x, weight), torch.ops.tpuchat.attention(query, keys, values, visible, 0.25)

    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        first, *others = (run() for _ in range(300))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(first, (x @ weight.float().T, attended.transpose(1, 2)), atol=1e-4, rtol=1e-4)
    assert all(all(map(torch.equal, first, other)) for other in others)
