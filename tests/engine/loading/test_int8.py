"""--quantize int8 gives the tokens of plain transformers on the same rounded weights, in the planned memory."""

import os

import pytest
import torch
from torch import nn
from transformers import core_model_loading

from tests.support import backends, tiny
from tests.support.driving import ROOT, play_models, refusal, tpuchat_json
from tests.support.loading import load, prepare
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.engine.backends import int8
from tpuchat.engine.backends.libtpu_flags import set_libtpu_flags
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.inspect import tensor_stats
from tpuchat.engine.loading import weights
from tpuchat.engine.loading.int8 import Quantizer
from tpuchat.protocol.options import EngineOptions

pytestmark = pytest.mark.usefixtures("fresh_compiler")
SPLIT_BY_INPUT = ("o_proj", "down_proj")


def rounded(model, ranks=1):
    """The model with each output's weights rounded to 255 levels. In a group, each rank rounds its own shard."""
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if (type(module) is nn.Linear and name == "weight") or (path.endswith("experts") and weight.ndim == 3):
                axis = -2 if getattr(module, "is_transposed", False) else -1
                shards = weight.chunk(ranks if any(end in f"{path}.{name}" for end in SPLIT_BY_INPUT) else 1, axis)
                steps = [(shard.abs().amax(axis, keepdim=True) / 127).clamp(min=1e-30) for shard in shards]
                levels = [(shard / step).round() * step for shard, step in zip(shards, steps, strict=True)]
                setattr(module, name, nn.Parameter(torch.cat(levels, axis), requires_grad=False))
    return model


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5", "gpt2"])
def test_the_tokens_are_those_of_the_rounded_model_and_the_bytes_are_the_planned_ones(saved, kind):
    model, plan = load(saved(kind), quantize="int8"), prepare(saved(kind), quantize="int8").plan
    assert [sum(weight.nbytes for weight in model.parameters())] == plan.weight_bytes_per_rank
    assert model.lm_head._parameters["weight"].dtype == torch.int8
    turns = Loop(model, backends.cpu(), "never").play_without_compiling()
    assert_tokens_are_transformers(turns, rounded(tiny.model(kind)))


def test_layers_that_share_a_weight_share_its_scales():
    quantizer, weight = Quantizer(vocabulary=0, backend=backends.cpu()), nn.Parameter(torch.eye(4) * 3)
    weight._is_hf_initialized = True
    with quantizer.watching():
        layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
        layers[0].weight = weight
        layers[1].weight = layers[0].weight
    quantizer.finish(layers)
    assert layers(torch.ones(4)).tolist() == pytest.approx([9] * 4)


@pytest.mark.parametrize("tokens", [1, 2, 5, 40])
@pytest.mark.parametrize("inputs", [24, 203])
def test_the_cpu_kernel_multiplies_as_torch_does(tokens, inputs):
    torch.manual_seed(0)
    x, weight, scales = torch.randn(tokens, inputs), torch.randint(-127, 128, (37, inputs)).char(), torch.rand(37)
    expected = x.double() @ weight.double().T * scales
    assert torch.allclose(backends.cpu().multiply_int8(x, weight, scales).double(), expected, atol=2e-3)


def test_float16_does_not_overflow_and_a_row_of_zeros_stays_zero():
    weight, scales = int8.quantize(torch.tensor([[0.5] * 8, [0.0] * 8], dtype=torch.float16), input_axis=-1)
    output = int8.multiply(torch.full((1, 8), 1000, dtype=torch.float16), weight, scales[:, 0])
    assert output[0].tolist() == pytest.approx([4000, 0], rel=1e-2)


def test_each_weight_is_quantized_before_the_next_is_read(saved, monkeypatch):
    prepared = prepare(saved("llama"), quantize="int8")
    events, read, quantize = [], core_model_loading._materialize_copy, int8.quantize
    monkeypatch.setattr(core_model_loading, "_materialize_copy", lambda *given: events.append("r") or read(*given))
    monkeypatch.setattr(int8, "quantize", lambda *given: events.append("q") or quantize(*given))
    weights.load_model(prepared, backends.cpu(), lambda _: None)
    assert events.count("q") == 2 * 7 + 1
    assert "rrrrr" not in "".join(events)  # The embedding, the output layer and a norm come before the first.


def test_the_inspector_and_the_models_own_code_see_the_weights_values(saved):
    model, expected = load(saved("llama"), quantize="int8"), rounded(tiny.model("llama")).lm_head.weight
    assert torch.allclose(model.lm_head.weight, expected, atol=1e-6)
    stats = tensor_stats.measure(model, "lm_head.weight", ControlGroup())
    assert (stats.min, stats.max) == pytest.approx((float(expected.min()), float(expected.max())))


def test_the_planner_offers_int8_only_where_it_would_fit_and_never_takes_it_unasked():
    def plan(model="qwen3-8b", **options):
        return prepare(ROOT / "tests/fixtures" / model, "v5e", tp=1, context=16384, **options).plan

    assert (plan().fits, plan().quantize, plan(quantize="int8").fits) == (False, None, True)
    assert "--quantize int8" in plan().advice
    assert "int8" not in plan("qwen3-30b-a3b").advice


def test_a_checkpoint_that_is_already_quantized_is_refused(tmp_path):
    folder = tiny.save(tmp_path, "llama")
    tiny.config("llama", quantization_config={"quant_method": "awq", "bits": 4}).save_pretrained(folder)
    assert "already quantized with AWQ 4-bit" in refusal(prepare, folder, quantize="int8")


@pytest.mark.parametrize(
    ("given", "quantize", "expected"),
    [
        ("--a=1", "int8", "--a=1 --xla_tpu_enable_dot_strength_reduction=false"),
        ("--xla_tpu_enable_dot_strength_reduction=true", "int8", "--xla_tpu_enable_dot_strength_reduction=true"),
        ("--a=1", "off", "--a=1"),
    ],
)
def test_libtpu_gets_its_flag_beside_the_users_own(monkeypatch, given, quantize, expected):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", given)
    set_libtpu_flags(EngineOptions(quantize=quantize))
    assert os.environ["LIBTPU_INIT_ARGS"] == expected


@pytest.mark.slow
def test_an_adapter_is_merged_and_then_quantized(saved, tmp_path):
    adapter, adapted = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    reply = tpuchat_json("ask", "w9", "-m", adapter, "--quantize", "int8", "--device", "cpu", "--max-new-tokens", 8)
    assert reply["quantize"] == "int8"
    assert reply["token_ids"] == tiny.greedy(rounded(adapted.merge_and_unload()), reply["prompt_token_ids"], 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "ranks"),
    [
        pytest.param("cpu", 2, marks=pytest.mark.extended),
        ("tpu", 1),
        pytest.param("tpu", 2, marks=pytest.mark.extended),
    ],
)
def test_in_a_group_and_on_a_tpu(request, tmp_path, device, ranks):
    if device == "tpu":
        request.getfixturevalue("tpu")
    changes = {"vocab_size": 251, "tie_word_embeddings": True}  # The last rank's shard of the output layer is short.
    folder = tiny.save(tmp_path / "model", "qwen3_moe", **changes)
    [result] = play_models(tmp_path, device, "auto", [(folder, {}, "int8")], ranks=ranks)
    assert (result["notices"], result["unexpected"], result["real"]) == ([], [], result["predicted"])
    assert_tokens_are_transformers(result["turns"], rounded(tiny.model("qwen3_moe", **changes), ranks))
