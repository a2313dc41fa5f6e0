"""The part of the sweep that CI runs: the families that people use today."""

import json
import subprocess
import sys

import pytest

from tests.support.driving import ROOT
from tests.sweep.architectures import CURRENT

pytestmark = pytest.mark.slow
_BATCHES = 4  # Each batch pays for the imports once, and they can run side by side.


def assert_served_by_the_static_loop(tmp_path, model_types, *passes):
    command = [sys.executable, "-m", "tests.sweep", *model_types, "--json", tmp_path / "results", "--passes", *passes]
    subprocess.run(command, cwd=ROOT, check=False)
    results = json.loads((tmp_path / "results").read_text())
    assert list(results) == model_types
    for model_type, row in results.items():
        notice = "Prompts are read one token at a time" if model_type == "jamba" else ""
        found = {name: (result["outcome"], result["detail"].partition(",")[0]) for name, result in row.items()}
        assert (model_type, found) == (model_type, dict.fromkeys(passes, ("static", notice)))


@pytest.mark.parametrize("batch", range(_BATCHES))
def test_with_padded_chunks_and_on_two_ranks(batch, tmp_path):
    assert_served_by_the_static_loop(tmp_path, CURRENT[batch::_BATCHES], "padded", "2-ranks")


@pytest.mark.parametrize(("model_type", "chips"), [("deepseek_v32", "simulator"), ("gpt_oss", "simulator-2")])
def test_on_the_simulator(model_type, chips, built_simulator, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_SIM_BUILD", str(built_simulator))
    assert_served_by_the_static_loop(tmp_path, [model_type], chips)
