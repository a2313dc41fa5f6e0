"""A plan that would change the model's output is refused before any weight is read."""

import json
import subprocess
import sys

import pytest

from tests.support.driving import ROOT
from tests.sweep import architectures


@pytest.mark.slow
def test_planted_faults_are_caught_in_a_group_in_bfloat16(tmp_path):
    folders = [tmp_path / model_type for model_type in ("gpt_oss", "gemma3n_text", "hrm_text")]
    for folder in folders:
        config = architectures.default_config(folder.name)
        if folder.name == "hrm_text":  # Its default runs its layers many times over.
            config = type(config)(H_cycles=1, L_cycles=1, num_hidden_layers=2)
        config.save_pretrained(folder)
    script = ["-m", "tests.support.plant_sharding_faults", *folders]
    command = [sys.executable, "-m", "tests.support.under_torchrun", "cpu", "2", *script]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    verdicts = json.loads(printed.partition("VERDICTS")[2])
    assert verdicts.pop("no fault") == ["passed"] * 3
    assert len(verdicts) == 3
    for fault, verdict in verdicts.items():
        assert "away from those of one chip" in verdict, fault
