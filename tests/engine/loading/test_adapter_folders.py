"""The folders that PEFT and TRL leave behind. The model that was saved is the truth."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny
from tests.support.driving import refusal, tpuchat_json
from tests.support.loading import load, load_with_notices, prepare
from tpuchat.engine.inspect.summary import describe
from tpuchat.engine.loading import weights
from tpuchat.protocol.options import EngineOptions

NEW_TOKENS = ["<tool>", "</tool>"]
PROMPT = [9, 250, 10, 251]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def lora(saved, tmp_path):
    folder, adapted = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    return Path(folder), adapted


def train_with_new_tokens(folder, base, rows=252, save_embedding_layers="auto", **settings):
    torch.manual_seed(0)
    tokenizer, model = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens(NEW_TOKENS)
    model.resize_token_embeddings(rows, mean_resizing=False)
    usual = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.normal_(std=0.3)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    tokenizer.save_pretrained(folder)
    return adapted


def assert_same_model(model, reference, prompt=(9, 10, 11)):
    torch.testing.assert_close(tiny.logprobs(model, prompt), tiny.logprobs(reference, prompt), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["llama", "qwen3"])  # The second ties its embeddings.
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [250, 251]},
    ],
    ids=str,
)
def test_a_lora_trained_with_new_tokens_is_pefts_model_attached_or_merged(saved, tmp_path, kind, settings):
    folder = tmp_path / "lora"
    train_with_new_tokens(folder, saved(kind), **settings)
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    model, notices = load_with_notices(folder)
    assert notices == ["The embeddings are resized from 250 to 252 tokens, as the adapter was trained."]
    assert_same_model(model, reference, PROMPT)
    assert prepare(folder).spec.vocabulary == 252

    in_group = prepare(folder, tp=2)
    weights.prepare_host(in_group, lambda _: None)
    merged = AutoModelForCausalLM.from_pretrained(weights.folder_of_copy())
    assert_same_model(merged, reference, PROMPT)
    assert merged.num_parameters() == in_group.spec.parameters


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_size_is_that_of_the_saved_embeddings_or_else_of_the_tokenizer(saved, tmp_path):
    padded = train_with_new_tokens(tmp_path / "padded", saved("llama"), rows=256)
    assert_same_model(load(tmp_path / "padded"), padded, PROMPT)
    unsaved = tmp_path / "unsaved"
    train_with_new_tokens(unsaved, saved("llama"), save_embedding_layers=False, trainable_token_indices=[250, 251])
    assert_same_model(load(unsaved), peft.AutoPeftModelForCausalLM.from_pretrained(unsaved), PROMPT)
    assert not prepare(unsaved).differs_only_in_adapter(prepare(saved("llama")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_with_new_tokens_gives_pefts_tokens_in_a_group(saved, tmp_path):
    folder = tmp_path / "lora"
    train_with_new_tokens(folder, saved("qwen3"), modules_to_save=["embed_tokens", "lm_head"])
    flags = ["--device", "cpu", "--compile", "never", "--tp", 2, "--max-new-tokens", 8]
    reply = tpuchat_json("ask", "w9 <tool> w10", "-m", folder, *flags)
    assert 250 in reply["prompt_token_ids"]
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert reply["token_ids"] == tiny.greedy(reference, reply["prompt_token_ids"], 8)


def test_named_adapters_in_subfolders_are_offered_and_never_mistaken_for_the_default(lora, tmp_path):
    _, adapted = lora
    adapted.add_adapter("ref", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "both")
    model, [notice] = load_with_notices(tmp_path / "both")
    assert "not those in ref" in notice
    assert_same_model(model, adapted)
    adapted.save_pretrained(tmp_path / "named", selected_adapters=["ref"])
    assert f"such as {tmp_path}/named/ref" in refusal(load, tmp_path / "named")
    adapted.set_adapter("ref")
    assert_same_model(load(tmp_path / "named/ref"), adapted)


def test_an_adapter_with_trls_value_head_beside_it_is_still_an_adapter(lora):
    folder, adapted = lora
    torch.save({"v_head.summary.weight": torch.ones(1, 48)}, folder / "pytorch_model.bin")
    model, [notice] = load_with_notices(folder)
    assert "Not used: pytorch_model.bin" in notice
    assert_same_model(model, adapted)


def test_an_adapter_beside_a_full_model_is_applied_exactly_once(lora, saved):
    folder, adapted = lora
    shutil.copytree(saved("llama"), folder, dirs_exist_ok=True)
    model, [notice] = load_with_notices(folder)
    assert "is applied to the full model beside it" in notice
    assert_same_model(model, adapted)

    merged = adapted.merge_and_unload()
    merged.save_pretrained(folder)
    model, notices = load_with_notices(folder)
    assert "taken to be merged in" in notices[-1]
    assert_same_model(model, merged)
    assert_same_model(load(saved("llama"), adapter=str(folder)), merged)

    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone"}))
    assert "already merged in is unknown" in refusal(load, folder)
    assert_same_model(load(folder, adapter=str(folder)), AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("name", ["adapter_model.bin", "pytorch_model.bin", "pytorch_model_fsdp.bin"])
def test_a_raw_state_dict_loads_as_an_adapter(saved, tmp_path, name):
    folder, adapted = tiny.save_adapter(tmp_path / "lora", saved("llama"), modules_to_save=["norm"], use_dora=True)
    Path(folder, "adapter_model.safetensors").unlink()
    adapted.base_model.model.model.norm.modules_to_save["default"].weight.normal_()
    torch.save(torch.compile(adapted).state_dict(), Path(folder, name))
    assert_same_model(load(folder), adapted)


def test_a_raw_state_dict_as_the_model_needs_only_the_adapters_config(lora, saved, tmp_path):
    _, adapted = lora
    folder = Path(shutil.copytree(saved("llama"), tmp_path / "raw"))
    save_file(adapted.state_dict(), folder / "model.safetensors")
    assert "Put the run's adapter_config.json in the folder" in refusal(load, folder)
    adapted.peft_config["default"].save_pretrained(folder)
    assert_same_model(load(folder), adapted)


def test_an_adapter_trained_with_the_vision_tower_gets_the_whole_model(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    config = AutoConfig.for_model("qwen3_5", text_config=tiny.config("qwen3_5").to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), settings)
    adapted.save_pretrained(tmp_path / "lora")
    assert_same_model(load(tmp_path / "lora"), adapted)
    assert not prepare(tmp_path / "lora").differs_only_in_adapter(prepare(tmp_path / "base"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task_type": "SEQ_CLS"}, "reward model"),
        ({"peft_type": "lora"}, "peft_type 'lora'"),
        ({"r": "4"}, "wrong type"),
    ],
)
def test_an_adapter_whose_config_cannot_work_is_refused_and_inspect_says_so(lora, change, message):
    config = lora[0] / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in refusal(prepare, lora[0])
    assert message in describe(EngineOptions(model=str(lora[0])))[0].notices[-1]
