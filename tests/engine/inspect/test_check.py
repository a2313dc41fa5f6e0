"""`tpuchat check` on tiny checkpoints, each broken in one way."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from tokenizers import processors

from tests.support import packed, tiny
from tpuchat.cli.check import command
from tpuchat.engine.inspect import stored_tensors
from tpuchat.engine.inspect.check.measure import measure
from tpuchat.engine.inspect.check.run import check
from tpuchat.errors import BadInput
from tpuchat.protocol.options import EngineOptions

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved("llama"), tmp_path / "model"))


@pytest.fixture
def sharded(folder):
    (folder / "model.safetensors").unlink()
    tiny.model("llama").save_pretrained(folder, max_shard_size="100KB")
    return folder


def faults(model, **options):
    """Each error and warning as a line."""
    found = [one for one in check(EngineOptions(model=str(model)), **options).findings if one.level != "ok"]
    assert all(one.fix for one in found)
    return [f"{one.level} {one.subject}: {one.message} {one.fix}" for one in found]


def assert_only(model, *parts):
    [fault] = faults(model)
    assert all(part in fault for part in parts), fault


def edit_weights(folder, edit, name="model.safetensors"):
    weights = load_file(Path(folder, name), backend="pread")
    edit(weights)
    save_file(weights, Path(folder, name))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def plant_nan(weights):
    weights[UP][3, 4] = math.nan


@pytest.mark.parametrize("kind", ["qwen3", "gemma3", "qwen3_moe", "qwen3_5", "gpt2", "gpt_oss", "deepseek_v3"])
def test_a_healthy_model_has_no_error_or_warning(saved, kind):
    assert faults(saved(kind)) == []


@pytest.mark.parametrize("shape", [(7, 300), (3, 40, 50), (900, 3), (1000,), ()])
def test_measures_are_those_of_torch_wherever_the_chunks_end(monkeypatch, shape):
    monkeypatch.setattr(stored_tensors, "CHUNK", 128)
    values = torch.randn(shape).bfloat16()
    if len(shape) > 1:
        values[1] = 0
        values.view(-1)[-3:] = torch.tensor([math.nan, math.inf, -math.inf])
    stored = stored_tensors.StoredTensor("w", shape, values.dtype, lambda start, stop: values.view(-1)[start:stop])
    found, finite = measure(stored, True, lambda _: None), values.double().nan_to_num(0, 0, 0)
    assert (found.nans, found.infinities) == (values.isnan().sum(), values.isinf().sum())
    assert (found.low, found.high) == (finite.min(), finite.max())
    assert found.rms == pytest.approx(float(finite.square().mean().sqrt()))
    assert found.row_peaks.equal(finite.abs().view(shape[0] if len(shape) > 1 else 1, -1).amax(1))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (plant_nan, f"error values: NaN in 1 tensor: {UP} (1 of 4,608)"),
        (lambda w: w[UP][0, :2].fill_(-math.inf), f"error values: Infinities in 1 tensor: {UP} (2 of 4,608)"),
        (lambda w: w[UP].zero_(), f"warning values: 1 dead tensor: {UP} (all zeros)"),
        (lambda w: w["lm_head.weight"].fill_(0.5), "error values: 1 dead tensor: lm_head.weight (all 0.5)"),
        (lambda w: w["model.norm.weight"].zero_(), "1 dead tensor: model.norm.weight"),
        (lambda w: w[UP][48:].zero_(), f"all zeros, in {UP} (48 of 96)"),
        (lambda w: w[UP].mul_(20), f"warning values: 1 outlying tensor: {UP} is 20 times larger"),
        (lambda w: w[UP].mul_(1e-3), f"1 outlying tensor: {UP} is 9"),
        (lambda w: w[UP][5, 5].fill_(900), f"1 outlying tensor: {UP} has a value of 900"),
        (lambda w: w["lm_head.weight"].mul_(100), "1 outlying tensor: lm_head.weight is"),
        (lambda w: w["model.norm.weight"].mul_(1000), "1 outlying tensor: model.norm.weight"),
        (lambda w: w[EMBEDDING][4].zero_(), "warning tokenizer: The embedding is zero, or nearly, for tokens that"),
        (lambda w: w.pop(UP), f"error keys: 1 weight missing, which transformers would make up: {UP}"),
        (lambda w: w.update({UP: w[UP][:90]}), f"{UP} is 90×48, not 96×48"),
        (lambda w: w.update({"probe.bias": torch.ones(3)}), "warning keys: 1 extra weight"),
        (lambda w: w.update({"v_head.summary.bias": torch.ones(1)}), "warning keys: A value head"),
        (lambda w: w.update({f"_orig_mod.{key}": w.pop(key) for key in list(w)}), "`_orig_mod.` from torch.compile"),
    ],
)
def test_a_fault_in_the_weights_is_named(folder, edit, expected):
    edit_weights(folder, edit)
    assert_only(folder, expected)


def test_a_tied_output_layer_with_values_of_its_own(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_only(folder, "The config ties lm_head.weight")


def test_an_expert_that_is_missing_or_dead(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_moe"), tmp_path / "moe")
    edit_weights(folder, lambda w: w.pop("model.layers.0.mlp.experts.2.up_proj.weight"))
    assert_only(folder, "error keys: Missing from some experts: model.layers.0.mlp.experts.2.up_proj.weight")
    folder = shutil.copytree(saved("gpt_oss"), tmp_path / "stacked")
    edit_weights(folder, lambda w: w["model.layers.0.mlp.experts.down_proj"][1].zero_())
    assert_only(folder, "experts.down_proj (1 of 4)")


def test_a_pickle_is_read(folder):
    weights = tiny.model("llama").state_dict()
    plant_nan(weights)
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_only(folder, f"NaN in 1 tensor: {UP}")


def test_quantized_weights(tmp_path):
    assert faults(packed.save_mxfp4(tmp_path / "mxfp4")[0]) == []
    folder, _ = packed.save_fp8(tmp_path / "fp8", "llama", block=16)
    assert faults(folder) == []
    edit_weights(folder, lambda w: w[f"{UP}_scale_inv"][0, 0].fill_(math.nan))
    assert_only(folder, f"NaN in 1 tensor: {UP}_scale_inv")
    edit_weights(folder, lambda w: w.pop(f"{UP}_scale_inv"))
    assert_only(folder, "error keys", "missing: model.layers.1.mlp.up_proj")


def test_the_keys_of_a_scheme_that_stays_packed_are_compared_without_its_package(folder):
    def pack(weights):
        for layer in [key.removesuffix(".weight") for key in weights if "_proj" in key]:
            del weights[f"{layer}.weight"]
            weights[f"{layer}.qweight"] = torch.randint(2**30, (6, 48), dtype=torch.int32)
            weights[f"{layer}.qzeros"] = torch.full((2, 6), 7, dtype=torch.int32)
            weights[f"{layer}.scales"] = torch.rand(2, 48)

    edit_weights(folder, pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert faults(folder) == []
    edit_weights(folder, lambda w: [w.pop(key) for key in list(w) if "1.mlp.up_proj" in key])
    assert_only(folder, f"1 weight missing, which transformers would make up: {UP}")


def test_every_damaged_shard_is_named_and_the_tokenizer_is_still_checked(sharded):
    assert faults(sharded) == []
    first, second, *_ = sorted(sharded.glob("model-*"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    missing, cut, unchecked = faults(sharded)
    assert missing.startswith("error files: Missing weight files, 1 of")
    assert first.name in missing
    assert f"error files: {second.name}" in cut
    assert unchecked.startswith("warning not checked: An error kept these checks from running: keys, values.")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model-00007-of-00007.safetensors", "Leftover weight files"),
        ("model.safetensors.tmp", "did not finish"),
        ("adapter_config.json", "lies beside a full model"),
    ],
)
def test_a_leftover_file(sharded, name, expected):
    (sharded / name).write_text("{}")
    assert_only(sharded, "warning files", expected, name)


def test_a_key_in_two_shards(sharded):
    last = max(sharded.glob("model-*")).name
    edit_weights(sharded, lambda w: w.update({EMBEDDING: torch.randn(250, 48)}), last)
    assert_only(sharded, f"error files: Stored in more than one shard: {EMBEDDING}")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("config.json", "no config.json"), ("model.safetensors", "no weights"), ("tokenizer*", "no tokenizer files")],
)
def test_a_missing_file_is_an_error(folder, pattern, expected):
    for path in folder.glob(pattern):
        path.unlink()
    error, unchecked = faults(folder)
    assert error.startswith("error")
    assert expected in error
    assert unchecked.startswith("warning not checked")


def test_a_tokenizer_that_does_not_match_the_embedding(folder, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    assert_only(folder, "error tokenizer", "251 tokens and the embedding 250 rows", "<tool>", "resize_token_embeddings")
    assert_only(tiny.save(tmp_path / "wide", "llama", vocab_size=500), "warning tokenizer", "another model's")


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("<end>", "with <end> (id 1), which is not an EOS, so generate() writes on. Set eos_token_id to [0, 1]"),
        ("<|im_end|>", "nor even a token"),
        ("w9", "with no EOS"),
        ("{% oops %}", "error template: The chat template is not valid Jinja"),
    ],
)
def test_an_end_of_turn_that_is_not_an_eos(folder, end, expected):
    edit_json(folder / "generation_config.json", eos_token_id=0)
    template = tiny.TEMPLATE.replace("<end>", end)
    tiny.tokenizer(template).save_pretrained(folder)
    assert_only(folder, expected)


@pytest.mark.parametrize(
    ("in_template", "by_tokenizer", "level"), [(1, 0, None), (0, 1, None), (1, 1, "warning"), (2, 0, "error")]
)
def test_a_double_bos(folder, in_template, by_tokenizer, level):
    tokenizer = tiny.tokenizer("{{ bos_token }}" * in_template + tiny.TEMPLATE)
    tokenizer.bos_token = "<system>"
    single = "<system> " * by_tokenizer + "$A"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, None, [("<system>", 2)])
    tokenizer.save_pretrained(folder)
    found = faults(folder)
    assert [one.partition(" template: A double BOS")[0] for one in found] == ([level] if level else [])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_sample": False, "temperature": 0.7}, "warning generation: do_sample is not set to True"),
        ({"do_sample": True, "temperature": 0}, "error generation: do_sample is true with a temperature of 0"),
        ({"do_sample": True, "top_p": 7}, "top_p = 7"),
        ({"min_new_tokens": 9, "max_new_tokens": 3}, "min_new_tokens is 9, which is more than max_new_tokens, 3"),
        ({"num_return_sequences": 3}, "error generation: transformers refuses generation_config.json"),
        ({"eos_token_id": [1, 999]}, "error generation: eos_token_id has the id 999"),
        ({"eos_token_id": "<end>"}, "error generation: eos_token_id is '<end>'"),
        ({"eos_token_id": 1, "suppress_tokens": [1]}, "The EOS 1 is also in suppress_tokens"),
    ],
)
def test_a_generation_config_that_contradicts_itself(folder, settings, expected):
    edit_json(folder / "generation_config.json", **settings)
    assert_only(folder, expected)


def test_adapters(folder, tmp_path):
    adapter, _ = tiny.save_adapter(tmp_path / "lora", folder)
    assert faults(adapter) == []
    assert faults(shutil.copytree(adapter, shutil.copytree(folder, tmp_path / "both"), dirs_exist_ok=True)) == []
    assert_only(tiny.save_adapter(tmp_path / "new", folder, init_lora_weights=True)[0], "The adapter is dead")
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
    edit_weights(adapter, lambda w: w[key][0].fill_(math.nan), "adapter_model.safetensors")
    assert_only(adapter, f"error values: NaN in 1 tensor: {key}")
    edit_json(Path(adapter, "adapter_config.json"), r=8)
    assert "error adapter" in faults(adapter)[1]
    shutil.rmtree(folder)
    no_base, nan, _ = faults(adapter)
    assert "base of the adapter" in no_base
    assert key in nan


def test_a_run_names_its_broken_checkpoints_and_its_last_sound_one(folder, tmp_path):
    run = tmp_path / "run"
    for step in (50, 100, 150):
        shutil.copytree(folder, run / f"checkpoint-{step}")
        (run / f"checkpoint-{step}" / "optimizer.pt").touch()
        edit_json(run / f"checkpoint-{step}" / "generation_config.json", top_k=5)
    edit_weights(run / "checkpoint-150", plant_nan)
    log = [{"step": step, "grad_norm": norm} for step, norm in ((10, math.inf), (20, 1), (130, math.nan))]
    (run / "checkpoint-150/trainer_state.json").write_text(json.dumps({"log_history": log}))
    verdict, nan, shared, diverged = faults(run)
    assert verdict.endswith("1 of 3 checkpoints: checkpoint-150. The last one with no errors is checkpoint-100.")
    assert nan.startswith("error checkpoint-150, values: NaN")
    assert shared.startswith("warning every checkpoint, generation")
    assert "grad_norm of nan since step 130" in diverged
    shutil.copytree(folder, run, dirs_exist_ok=True)
    assert faults(run) == []
    assert "1 of 4 checkpoints: checkpoint-150. The last one with no errors is final." in faults(run, every=True)[0]
    shutil.copytree(folder, run / "checkpoint-200")
    assert "checkpoint-150. Later checkpoints are sound, so suspect the files" in faults(run, every=True)[0]


def test_weights_on_the_hub_are_downloaded_unless_that_is_turned_off(folder, hub):
    edit_weights(folder, plant_nan)
    hub.add("team/model", str(folder))
    [unread] = faults("team/model", download=False)
    assert "not on this host" in unread
    assert_only("team/model", "NaN in 1 tensor")


def test_the_command_exits_with_1_only_on_an_error(folder, tmp_path):
    edit_weights(folder, lambda w: w[UP].zero_())
    done = CliRunner().invoke(command, [str(folder)], standalone_mode=False)
    assert (done.return_value, done.stdout.splitlines()[0]) == (0, f"! values: 1 dead tensor: {UP} (all zeros).")
    edit_weights(folder, plant_nan)
    done = CliRunner().invoke(command, [str(folder), "--json"], standalone_mode=False)
    assert done.return_value == 1
    assert json.loads(done.stdout)["findings"][0].keys() == {"level", "subject", "message", "fix"}
    (tmp_path / "empty").mkdir()
    with pytest.raises(BadInput, match="not a transformers model"):
        faults(tmp_path / "empty")


def test_a_cached_copy_that_stands_in_for_the_hubs_is_named(folder, hub):
    hub.add("team/model", str(folder))
    assert faults("team/model") == []
    hub.status = 403
    assert_only("team/model", "Using the cached copy")
