"""Quantized checkpoints that expand as they load, alone and in a group."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import packed, tiny
from tests.support.driving import play_models, refusal
from tests.support.loading import load, prepare
from tests.support.loop import assert_tokens_are_transformers
from tpuchat.catalog.locate import locate
from tpuchat.engine.loading import dequantize, state_dict


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Two ranks cut through blocks in each. DeepSeek's weights end in a shorter block, as the real ones do."""
    folder = tmp_path_factory.mktemp("packed")
    return {
        "qwen3_moe": packed.save_fp8(folder / "qwen3_moe", "qwen3_moe", block=16),
        "deepseek_v3": packed.save_fp8(folder / "deepseek_v3", "deepseek_v3", block=32),
        "gpt_oss": packed.save_mxfp4(folder / "gpt_oss"),
    }


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_the_weights_are_those_that_were_packed(checkpoints, kind):
    folder, reference = checkpoints[kind]
    model = load(folder)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert prepare(folder).plan.weight_bytes_per_rank == [sum(weight.nbytes for weight in model.parameters())]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_transformers_expands_them_to_the_same_values(checkpoints, kind):
    folder, _ = checkpoints[kind]
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(load(folder).state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_shard_of_mxfp4_experts_may_be_cut_along_any_axis(checkpoints):
    (folder, reference), name = checkpoints["gpt_oss"], "model.layers.0.mlp.experts.down_proj"
    weight = dequantize.expanded(state_dict.read(locate(folder)), {})[name]
    index = (slice(1, 3), slice(48, 96), slice(0, 7))
    assert torch.equal(weight[index].float(), reference.get_parameter(name)[index])


def test_a_model_too_large_for_one_chip_is_planned_on_several_from_its_config(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 48, "num_key_value_heads": 4}
    tiny.config("qwen3", **sizes, quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    plan = prepare(tmp_path, "v5e").plan
    assert (plan.quantization, plan.obstacle, plan.fits, plan.tp_size > 1) == ("FP8", None, True, True)


def test_scales_are_never_dropped_for_want_of_a_quantization_config(tmp_path):
    folder, _ = packed.save_fp8(tmp_path / "model", "llama", block=16)
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": None}))
    assert "scales would be ignored" in refusal(load, folder)


@pytest.mark.slow
@pytest.mark.extended
def test_two_ranks_give_the_tokens_of_one(checkpoints, tmp_path):
    cases = list(checkpoints.values())
    results = play_models(tmp_path, "cpu", "never", [(folder, {}) for folder, _ in cases], ranks=2)
    for (folder, reference), result in zip(cases, results, strict=True):
        assert (folder, result["real"]["weights"]) == (folder, result["predicted"]["weights"])
        assert result["real"]["weights"][0] < sum(weight.nbytes for weight in reference.parameters())
        assert_tokens_are_transformers(result["turns"], reference)
