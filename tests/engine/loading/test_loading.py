"""Finding, fetching and loading models, and each way in which that goes wrong."""

import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.driving import TPUCHAT, refusal, tpuchat, tpuchat_json, wait_for
from tests.support.loading import load, prepare
from tpuchat import chips
from tpuchat.catalog import local
from tpuchat.catalog.search import search_hub
from tpuchat.engine import failures
from tpuchat.engine.backends import detect
from tpuchat.engine.loading import load_plan, weights
from tpuchat.protocol.options import EngineOptions


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved("llama"), tmp_path / "model"))


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def set_config(**values):
    return rewrite("config.json", lambda data: json.dumps(json.loads(data) | values).encode())


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items() if name != "lm_head.weight"},
        folder / "model.safetensors",
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite("model.safetensors", lambda data: data[:-100]), "is cut short"),
        (rewrite("model.safetensors", lambda data: data[:40]), "cut short inside its header"),
        (rewrite("model.safetensors", lambda data: data.replace(b"[250,48]", b"[950,48]")), "false header"),
        (rewrite("model.safetensors", lambda data: b"\xff" * 8 + data[8:]), "not a safetensors file"),
        (rewrite("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (rewrite("config.json", lambda data: data[:-9]), "is not valid JSON"),
        (rewrite("tokenizer.json", lambda data: data[:99]), "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer files"),
        (drop_a_weight, "such as lm_head.weight"),
        (set_config(intermediate_size=64), "of the size its config asks for"),
        (set_config(model_type="bert", architectures=["BertForMaskedLM"]), "not a causal language model"),
        (set_config(model_type="brand_new"), "does not know the model type 'brand_new'"),
        (set_config(model_type="own", auto_map={"AutoConfig": "code.Config"}), "--trust-remote-code"),
    ],
)
def test_a_damaged_model_is_refused_with_its_cause(folder, damage, message):
    damage(folder)
    assert message in refusal(load, folder)


def test_a_config_saved_with_a_byte_order_mark_is_named_as_such(folder):
    rewrite("config.json", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))(folder)
    assert "byte order mark" in refusal(load, folder)


def test_running_out_of_memory_names_the_cures():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    problem = failures.describe(caught.value, "The engine")
    assert "ran out of memory" in problem.cause
    assert "--context" in problem.fix


@pytest.mark.parametrize(
    ("operation", "dtype", "is_advised"),
    [
        (torch.matmul, torch.bfloat16, True),
        (partial(torch.einsum, "ab,bc->ac"), torch.float16, True),
        (lambda x, weight: torch.conv1d(x, weight[..., None], weight[0]), torch.bfloat16, True),
        (lambda x, weight: torch.layer_norm(x, [2], weight[0]), torch.bfloat16, True),
        (torch.matmul, torch.int64, False),
    ],
)
def test_float32_is_advised_for_code_that_mixes_it_with_16_bits(operation, dtype, is_advised):
    with pytest.raises(RuntimeError) as caught:
        operation(torch.ones(2, 2), torch.ones(2, 2, dtype=dtype))
    assert ("--dtype float32" in failures.describe(caught.value, "The model").fix) == is_advised


def test_chips_that_torch_cannot_see_are_an_error_and_never_the_cpu(monkeypatch):
    monkeypatch.setattr(chips, "on_the_bus", lambda: [chips.Chip(chips.GENERATIONS["v6e"], "/dev/vfio/0")])
    assert "This host has 1 TPU v6e chip, but" in refusal(detect.detect, "auto")


@pytest.mark.parametrize(
    ("chip", "default"), [(None, "HuggingFaceTB/SmolLM2-360M-Instruct"), ("v6e", "Qwen/Qwen3-0.6B")]
)
def test_with_no_model_named_the_devices_default_is_fetched(hub, saved, chip, default):
    hub.add(default, Path(saved("llama")))  # The Hub has no other.
    hardware = detect.hypothetical(chips.GENERATIONS[chip]) if chip else detect.detect("cpu")
    assert load_plan.prepare(EngineOptions(), hardware).source.name == default
    assert "config.json" in {name for name, *_ in hub.served}


def test_only_the_needed_files_are_fetched_with_progress_and_then_load_offline(hub, folder, monkeypatch):
    hub.add("team/tiny", folder, **{"pytorch_model.bin": b"x", "onnx/model.onnx": b"x", "run.py": b"x"})
    prepared, events = prepare("team/tiny"), []
    assert "model.safetensors" not in {name for name, *_ in hub.served}
    weights.download(prepared, events.append)
    assert {name for name, *_ in hub.served} == {path.name for path in folder.iterdir()}
    assert events[-1].done == events[-1].total == (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tiny.greedy(load("team/tiny"), [9], 4) == tiny.greedy(tiny.model("llama"), [9], 4)


def test_each_refusal_of_the_hub_is_plain(hub, folder, monkeypatch):
    for name in ("team/tiny", "team/gated"):
        hub.add(name, folder)
    hub.gated.add("team/gated")
    assert "is gated" in refusal(prepare, "team/gated")
    assert "has no model team/typo" in refusal(prepare, "team/typo")
    assert "no such revision" in refusal(prepare, "team/tiny", revision="v9")
    assert "neither a folder nor a Hub id" in refusal(prepare, "not a/model/id")
    prepare("team/tiny")
    hub.has_search = False
    assert "offers no search" in refusal(search_hub, "tiny")
    hub.status = 429
    assert "limiting your requests" in refusal(search_hub, "tiny")
    assert "only partly downloaded" in refusal(load, "team/tiny")
    hub.shutdown()
    hub.server_close()
    assert "Cannot reach the Hub" in refusal(search_hub, "tiny")
    assert local.find() == []  # Only its config was fetched.


def test_search_follows_the_hubs_pages(hub, folder):
    names = [f"team/tiny-{number}" for number in range(5)]
    for name in (*names, "team/other"):
        hub.add(name, folder)
    assert [one["id"] for one in tpuchat_json("models", "search", "TINY")] == names


@pytest.mark.slow
def test_a_cancelled_download_resumes_and_is_then_listed_and_deleted(hub, tmp_path, monkeypatch):
    hub.add("team/big", tiny.save(tmp_path / "big", "llama", intermediate_size=24_000))
    hub.stall_after = 12 * 2**20
    with subprocess.Popen([*TPUCHAT, "models", "download", "team/big"]) as downloading:
        wait_for(lambda: any(part.stat().st_size > 2**20 for part in tmp_path.rglob("*.incomplete")))
        downloading.kill()
    assert [(one.model, one.complete) for one in local.find()] == [("team/big", False)]
    hub.stall_after = None
    path = tpuchat_json("models", "download", "team/big")["path"]
    assert Path(path, "model.safetensors").read_bytes() == hub.repos["team/big"]["model.safetensors"]
    assert hub.served[-1][1] > 2**20
    (tmp_path / "a-refused").mkdir()
    (tmp_path / "a-refused/config.json").write_text('{"model_type": "vit"}')
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        listed, *in_folders = tpuchat_json("models", "list", "--device", "cpu")
    assert [(Path(one["model"]).name, bool(one["problem"])) for one in in_folders] == [
        ("big", False),
        ("a-refused", True),
    ]
    assert [listed[name] for name in ("model", "complete", "fits", "tp_size")] == ["team/big", True, True, 1]
    tpuchat("models", "delete", "team/big", stdin=b"n\n", status=130)
    assert Path(path).exists()
    assert tpuchat_json("models", "delete", "team/big", "--yes")["freed_bytes"] > 24 * 2**20
    assert local.find() == []
    assert "may be the only copy" in refusal(local.delete, str(tmp_path / "big"))


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_it_is_trusted(folder, tmp_path):
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    set_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})(folder)
    ask = ["ask", "w9", "-m", folder, "--device", "cpu", "--compile", "never", "--max-new-tokens", 4]
    assert "--trust-remote-code" in refusal(load, folder)
    assert not ran.exists()
    reply = tpuchat_json(*ask, "--trust-remote-code", env={"HF_MODULES_CACHE": str(tmp_path / "modules")})
    assert ran.exists()
    assert reply["token_ids"] == tiny.greedy(tiny.model("llama"), reply["prompt_token_ids"], 4)
