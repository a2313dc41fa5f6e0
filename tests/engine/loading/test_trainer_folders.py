"""What Trainer, FSDP, DDP, DeepSpeed, TRL and torch.compile leave in a folder."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import merge_fsdp_weights
from huggingface_hub import constants
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoConfig, AutoModelForImageTextToText, Emu3Config, Trainer, TrainingArguments
from transformers.utils import is_timm_available

from tests.support import backends, tiny
from tests.support.driving import refusal
from tests.support.loading import load, load_with_notices, prepare
from tests.sweep import architectures
from tpuchat.cli.plan import make_plan
from tpuchat.config.settings import model_key
from tpuchat.engine.inspect.summary import describe
from tpuchat.engine.loading import hf_config, weights
from tpuchat.protocol.options import EngineOptions

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved("llama"), tmp_path / "model"))


@pytest.fixture
def no_weights(folder):
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def trained():
    """A model with the config of `folder`, and other weights."""
    return tiny.model("llama", seed=1)


def assert_loads(folder, reference, **options):
    """Return the notices, which `inspect` gives too."""
    model, notices = load_with_notices(folder, **options)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert set(notices) <= set(describe(EngineOptions(model=str(folder), **options))[0].notices)
    return " ".join(notices)


def assert_refused(folder):
    """Return the refusal, which `plan` and `inspect` report too."""
    message, options = refusal(load, folder), EngineOptions(model=str(folder), device="cpu")
    assert str(make_plan(options, chip=None).obstacle) == message
    assert f"It cannot be loaded. {message}" in describe(options)[0].notices
    return message


def set_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def age(path):
    os.utime(path, (0, 0))


def test_a_trainers_run_offers_its_checkpoints_and_each_loads(tmp_path, trained):
    run, rows = tmp_path / "run", [{"input_ids": tiny.ids(8), "labels": tiny.ids(8)}]
    arguments = TrainingArguments(run, max_steps=10, save_steps=9, use_cpu=True, disable_tqdm=True, report_to=[])
    with torch.enable_grad():
        trainer = Trainer(trained.requires_grad_(), arguments, train_dataset=rows, processing_class=tiny.tokenizer())
        trainer.train()
    message = refusal(load, run)
    assert "2 checkpoints: checkpoint-9, checkpoint-10." in message
    assert f"such as {run}/checkpoint-10" in message
    assert assert_loads(run / "checkpoint-10", trained) == ""

    (run / "checkpoint-10/trainer_state.json").write_text('{"best_model_checkpoint": "elsewhere/checkpoint-9"}')
    trained.config.save_pretrained(run)  # Some trainers write the config before they start.
    assert f"best is {run}/checkpoint-9" in assert_refused(run)
    trainer.save_model()
    assert "not those in checkpoint-9, checkpoint-10" in assert_loads(run, trained)


def test_a_checkpoint_in_a_subfolder_on_the_hub_is_offered_and_loads(hub, folder, monkeypatch):
    hub.repos["team/run"] = {f"checkpoint-5/{path.name}": path.read_bytes() for path in folder.iterdir()}
    assert "such as team/run/checkpoint-5" in refusal(load, "team/run")
    assert "has no folder checkpoint-6" in refusal(load, "team/run/checkpoint-6")
    assert_loads("team/run/checkpoint-5", tiny.model("llama"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads("team/run/checkpoint-5", tiny.model("llama"))


def test_the_state_dict_of_a_compiled_model_loads_with_its_generation_config(no_weights, trained):
    (no_weights / "generation_config.json").write_text('{"eos_token_id": 7}')
    save_file(torch.compile(trained).state_dict(), no_weights / "model.safetensors")
    assert "`_orig_mod.` from torch.compile" in assert_loads(no_weights, trained)
    assert load(no_weights).generation_config.eos_token_id == 7


def test_wrappers_around_layers_and_a_state_dict_inside_a_training_checkpoint(no_weights, trained):
    wrapped = tiny.model("llama", seed=1)
    wrapped.model.layers[0] = torch.compile(checkpoint_wrapper(wrapped.model.layers[0]))
    parameters = dict(torch.nn.DataParallel(wrapped).named_parameters())
    torch.save({"model": parameters, "optimizer": {"lr": 0.1}, "step": 3}, no_weights / "pytorch_model.bin")
    notices = assert_loads(no_weights, trained)
    assert all(name in notices for name in ("_orig_mod", "_checkpoint_wrapped_module", "`module.`"))


def test_fsdps_full_state_dict_loads_and_is_not_mapped(no_weights, trained):
    path = no_weights / "pytorch_model_fsdp.bin"
    torch.save(trained.state_dict(), path)
    model = load(no_weights)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("subfolder", "command", "convert"),
    [("pytorch_model_fsdp_0", "accelerate merge-weights", merge_fsdp_weights), ("", "dcp_to_torch", dcp_to_torch_save)],
)
def test_the_converter_that_is_named_for_dcp_gives_a_model_that_loads(no_weights, trained, subfolder, command, convert):
    dcp.save({"model": trained.state_dict()}, checkpoint_id=no_weights / subfolder)
    convert(*shlex.split(assert_refused(no_weights).partition(command)[2]))
    assert_loads(no_weights, trained)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_shards_that_transformers_saves_for_each_rank_load_as_they_are(no_weights, trained):
    dcp.save(trained.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(no_weights), save_distributed=True))
    assert_loads(no_weights, trained)
    set_config(no_weights, num_hidden_layers=3)
    assert "model.layers.2" in refusal(load, no_weights)


@pytest.mark.parametrize(
    ("file", "converter"),
    [
        ("global_step20/zero_pp_rank_0_mp_rank_00_model_states.pt", "zero_to_fp32.py"),
        ("0/_CHECKPOINT_METADATA", "Orbax"),
        ("model_world_size_8_rank_0.pt", "verl.model_merger"),
        ("model-00001-of-00002.safetensors", "shards and their index"),
    ],
)
def test_a_format_that_needs_converting_is_named(no_weights, file, converter):
    (no_weights / file).parent.mkdir(parents=True, exist_ok=True)
    (no_weights / file).touch()
    assert converter in assert_refused(no_weights)


def test_weights_that_zero_3_did_not_gather_are_explained(no_weights, trained):
    save_file({name: torch.empty(0) for name in trained.state_dict()}, no_weights / "model.safetensors")
    assert "stage3_gather_16bit_weights_on_model_save" in assert_refused(no_weights)


def test_weights_without_a_config_are_told_what_they_lack(folder):
    (folder / "config.json").unlink()
    assert "has weights in model.safetensors, but no config.json" in refusal(load, folder)


def test_new_shards_win_over_an_older_file_and_both_are_named(folder, trained):
    trained.save_pretrained(folder, max_shard_size="200KB")
    age(folder / "model.safetensors")
    notices = assert_loads(folder, trained)
    assert "Loading model-00001-of-00002.safetensors, model-00002" in notices
    assert "Not used: model.safetensors." in notices
    for path in folder.glob("model*"):
        age(path)
    (folder / "model.safetensors").touch()
    assert "holds two saves" in assert_refused(folder)
    tiny.model("llama", seed=2).save_pretrained(folder)  # This deletes the shards, and leaves their index.
    assert assert_loads(folder, tiny.model("llama", seed=2)) == ""


def test_an_index_needs_only_its_weight_map(no_weights, trained):
    trained.save_pretrained(no_weights, max_shard_size="200KB")
    index = no_weights / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"]}))
    assert_loads(no_weights, trained)


def test_a_newer_pickle_is_refused_only_if_its_weights_differ(folder, trained):
    age(folder / "model.safetensors")
    torch.save(tiny.model("llama").half().state_dict(), folder / "pytorch_model.bin")
    assert "Not used: pytorch_model.bin." in assert_loads(folder, tiny.model("llama"))
    torch.save(trained.state_dict(), folder / "pytorch_model.bin")
    assert "the newer pytorch_model.bin with other weights" in assert_refused(folder)


def test_the_file_that_the_config_names_is_the_one_that_loads(folder, trained):
    save_file(trained.state_dict(), folder / "ema.safetensors")
    set_config(folder, transformers_weights="ema.safetensors")
    assert "Loading ema.safetensors" in assert_loads(folder, trained)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "tokenizer.json", "config.json", "model.safetensors.index.json"])
def test_any_git_lfs_pointer_is_named(no_weights, trained, name):
    torch.save(trained.state_dict(), no_weights / "pytorch_model.bin")
    (no_weights / name).write_bytes(POINTER)
    message = refusal(load, no_weights)
    assert "git lfs pull" in message
    assert name in message


def test_a_pickle_of_objects_is_never_run(no_weights, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, no_weights / "pytorch_model.bin")
    message = assert_refused(no_weights)
    assert "holds Python objects" in message
    assert "weights_only" not in message
    assert not (tmp_path / "ran").exists()


def test_weights_that_the_model_does_not_use_are_reported(folder, trained):
    head = {"v_head.summary.weight": torch.ones(1, 48), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(trained.state_dict() | head, folder / "model.safetensors")
    notices = assert_loads(folder, trained)
    assert "value head" in notices
    assert "no place for" not in notices
    set_config(folder, num_hidden_layers=1)
    assert "9 weights that its config has no place for, such as model.layers.1." in load_with_notices(folder)[1][0]


@pytest.mark.parametrize("change", [{"hidden_act": "own"}, {"hidden_size": "wide"}, {"intermediate_size": 64}])
def test_a_known_type_that_works_only_with_its_own_code_names_the_flag(folder, change):
    set_config(folder, auto_map={"AutoModelForCausalLM": "own.Model"}, **change)
    assert "--trust-remote-code" in refusal(load, folder)


def test_custom_generate_is_fetched_and_used_only_when_it_is_trusted(hub, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    code = b"def generate(model, **options):\n    return type(model).__name__\n"
    hub.add("team/own", folder, **{"custom_generate/generate.py": code})
    model, [notice] = load_with_notices("team/own")
    assert "--trust-remote-code" in notice
    assert "generate" not in vars(model)
    assert not any(name.endswith(".py") for name, *_ in hub.served)
    model, notices = load_with_notices("team/own", trust_remote_code=True)
    assert (model.generate(), notices) == ("LlamaForCausalLM", [])


def test_a_model_that_can_see_says_that_only_text_is_used(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llava", text_config=tiny.config("llama"), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    assert assert_loads(tmp_path / "model", model).endswith("can also take images, but only text is used here.")


def test_gemma_3n_loads_without_timm_which_only_its_vision_tower_needs(tmp_path):
    assert not is_timm_available()
    model = architectures.tiny_model(architectures.default_config("gemma3n"))
    tower = {"model.vision_tower.timm_model.conv_stem.conv.weight": torch.ones(4, 3, 3, 3)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | tower)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert assert_loads(tmp_path, model) == f"{tmp_path} can also take images and audio, but only text is used here."


def test_a_package_that_the_model_needs_is_named(folder):
    (folder / "own.py").write_text("import no_such_package\n")
    set_config(folder, auto_map={"AutoModelForCausalLM": "own.Model"})
    message = refusal(load, folder, trust_remote_code=True)
    assert "needs a package that is missing" in message
    assert "no_such_package" in message


def test_code_for_an_older_transformers_is_not_told_to_install_a_package(folder):
    (folder / "own.py").write_text("from transformers.utils import removed_long_ago\n")
    set_config(folder, auto_map={"AutoModelForCausalLM": "own.Model"})
    message = refusal(load, folder, trust_remote_code=True)
    assert "another version of a package" in message
    assert "pip" not in message


def test_emu3_is_loaded_by_the_class_that_saved_it():
    config = Emu3Config(architectures=["Emu3ForConditionalGeneration"])
    assert hf_config.auto_class(config, "emu3") is AutoModelForImageTextToText


def test_a_fault_in_weights_from_the_hub_shows_once_they_are_downloaded(hub, folder):
    set_config(folder, intermediate_size=64)
    hub.add("team/wrong", folder)
    prepared = prepare("team/wrong")
    weights.require_loadable(prepared)
    weights.download(prepared, lambda _: None)
    assert "48×96 in the files, and 48×64 in" in refusal(weights.load_model, prepared, backends.cpu(), lambda _: None)


def test_a_mistyped_checkpoint_of_a_local_run_lists_those_that_there_are(tmp_path, monkeypatch):
    (tmp_path / "run/checkpoint-20").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert "That run has checkpoint-20." in refusal(prepare, model_key("run/checkpoint-30"))
