"""The part of the sweep that the tests run: the families that people use today."""

import json
import subprocess
import sys

import pytest

from tests.support.driving import ROOT
from tests.sweep.architectures import CURRENT

pytestmark = pytest.mark.slow
SHARDED_IN_THEIR_OWN_WAY = [
    "llama4",
    "gemma4",
    "gpt_oss",
    "qwen3_vl_moe",
    "deepseek_v3",
    "glm5_next",
    "nemotron_h",
]


def assert_served_by_the_static_loop(tmp_path, model_types, *passes):
    command = [sys.executable, "-m", "tests.sweep", *model_types, "--json", tmp_path / "results", "--passes", *passes]
    subprocess.run(command, cwd=ROOT, check=False)
    results = json.loads((tmp_path / "results").read_text())
    assert list(results) == model_types
    for model_type, row in results.items():
        notice = "Prompts are read one token at a time" if model_type == "jamba" else ""
        found = {name: (result["outcome"], result["detail"].partition(",")[0]) for name, result in row.items()}
        assert (model_type, found) == (model_type, dict.fromkeys(passes, ("static", notice)))
        assert all(result["logits_were_compared"] for result in row.values())


@pytest.mark.parametrize("batch", [0, pytest.param(1, marks=pytest.mark.extended)])
def test_with_padded_chunks(batch, tmp_path):
    assert_served_by_the_static_loop(tmp_path, CURRENT[batch::2], "padded")


def test_on_two_ranks(tmp_path):
    assert_served_by_the_static_loop(tmp_path, SHARDED_IN_THEIR_OWN_WAY, "2-ranks")


@pytest.mark.extended
def test_in_bfloat16_a_model_that_multiplies_by_a_layers_weight_itself(tmp_path):
    assert_served_by_the_static_loop(tmp_path, ["jamba"], "bfloat16")


@pytest.mark.extended
def test_a_vision_tower_that_has_only_eager_attention_keeps_it(tmp_path):
    assert_served_by_the_static_loop(tmp_path, ["apertus1p5"], "cpu")


@pytest.mark.extended
def test_sparse_attention_on_the_simulator(built_simulator, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_SIM_BUILD", str(built_simulator))
    assert_served_by_the_static_loop(tmp_path, ["deepseek_v32"], "simulator")
