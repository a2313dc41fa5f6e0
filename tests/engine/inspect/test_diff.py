import cProfile
import json
import math
import shutil

import msgspec
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.driving import refusal
from tpuchat.cli.diff import print_diff
from tpuchat.engine.inspect import stored_tensors, summary
from tpuchat.engine.inspect.diff import names
from tpuchat.engine.inspect.diff.comparison import Comparison, Request
from tpuchat.protocol.diff import Diff, ValueChange
from tpuchat.protocol.options import EngineOptions
from tpuchat.session.change_map import ChangeMap
from tpuchat.session.wording import describe_adapter

UP, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def several_chunks_to_a_tensor(monkeypatch):
    monkeypatch.setattr(stored_tensors, "CHUNK", 2000)


def diff(before, after, **options):
    """The result as the app gets it, through JSON."""
    found = Comparison(Request(before=before and str(before), after=str(after), **options)).run()
    return msgspec.json.decode(msgspec.json.encode(found), type=Diff)


def by_name(found):
    return {change.name: change for change in found.tensors}


def relative(before, after):
    return float((after.double() - before.double()).norm() / before.double().norm())


def edited(source, folder, edit=lambda state: state, **config):
    shutil.copytree(source, folder)
    state = edit(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors")
    update_json(folder / "config.json", **config)
    return folder


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_each_change_is_torchs_across_shards_and_dtypes(saved, tmp_path):
    before, after = tiny.model("llama"), tiny.model("llama", rms_norm_eps=1e-3)
    for index, weight in enumerate(after.parameters()):
        weight += 0.01 * index * torch.randn_like(weight)
    after.generation_config.max_new_tokens = 7
    after.bfloat16().save_pretrained(tmp_path / "after", max_shard_size="40KB")
    found = diff(saved("llama"), tmp_path / "after")
    old, new = before.state_dict(), after.state_dict()
    assert {one.name: one.relative_change for one in found.tensors} == pytest.approx(
        {name: relative(old[name], new[name]) for name in old}, rel=1e-9
    )
    whole = [torch.cat([tensor.flatten() for tensor in state.values()]) for state in (old, new)]
    assert found.relative_change == pytest.approx(relative(*whole))
    up = by_name(found)[UP]
    assert up.max_difference == pytest.approx(float((new[UP] - old[UP]).abs().max()))
    assert (up.changed_values, up.before_dtype, up.after_dtype) == ((new[UP] != old[UP]).sum(), "float32", "bfloat16")
    assert found.config == {"dtype": ValueChange("float32", "bfloat16"), "rms_norm_eps": ValueChange(1e-6, 1e-3)}
    assert found.generation_config == {"max_new_tokens": ValueChange(None, 7)}
    assert found.tokenizer is None
    assert "has no tokenizer files. The tokenizers and templates are not compared." in found.notices[0]


def test_nans_zeros_and_other_shapes_are_marked_on_the_map(saved, tmp_path, capsys):
    q, k, v, o = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkvo")

    def with_zeros(state):
        return state | {q: 0 * state[q], k: 0 * state[k]}

    def damaged(state):
        state[UP][90, 3], state[UP][0, 0] = math.nan, math.inf
        del state[o]
        return state | {
            k: 0 * state[k],
            v: state[v][:8],
            "v_head.weight": torch.ones(3),
            EMBEDDING: state[EMBEDDING] * 2,
        }

    found = diff(edited(saved("llama"), tmp_path / "a", with_zeros), edited(saved("llama"), tmp_path / "b", damaged))
    changes = by_name(found)
    assert [changes[name].relative_change for name in (UP, q, k, v, EMBEDDING)] == [None, None, 0, None, 1]
    assert (changes[UP].after_non_finite, found.added, found.removed) == (2, ["v_head.weight"], [o])
    print_diff(found, 80)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.split("\n")]
    expected = [
        "mlp.up_proj · ! NaN",
        "self_attn.q_proj ^ ·",
        "self_attn.v_proj ? ·",
        "self_attn.o_proj - ·",
        "v_head +",
    ]
    expected += ["embed_tokens ▇▇▇ 100%", f"{UP} NaN or infinite values: 0 before, 2 after", f"Removed: {o}"]
    assert [start for start in expected if not any(line.startswith(start) for line in lines)] == []


def test_added_tokens_resize_the_embedding_and_a_template_changes(saved, tmp_path):
    model, tokenizer = tiny.model("qwen3"), tiny.tokenizer(tiny.TEMPLATE + "\nmore")
    tokenizer.add_tokens(["<tool>", "<result>"])
    tokenizer.padding_side = "left"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight[:250] *= 1.5
    model.save_pretrained(tmp_path / "after")
    tokenizer.save_pretrained(tmp_path / "after")
    update_json(tmp_path / "after/tokenizer_config.json", padding_side="left")
    found = diff(saved("qwen3"), tmp_path / "after")
    assert by_name(found)[EMBEDDING].relative_change == pytest.approx(0.5)
    assert (by_name(found)[EMBEDDING].after_shape, "lm_head.weight" in by_name(found)) == ((252, 48), False)
    assert {kind: tokens.first for kind, tokens in found.tokens.items()} == {"added": ["<tool>", "<result>"]}
    assert found.tokenizer == {"padding_side": ValueChange("right", "left"), "tokens": ValueChange(250, 252)}
    assert (found.chat_template[1:], found.notices) == ([f" {tiny.TEMPLATE}", "+more"], [])


def test_a_tokenizer_whose_ids_mean_other_tokens_is_named(saved, tmp_path):
    file = edited(saved("llama"), tmp_path / "after") / "tokenizer.json"
    file.write_text(file.read_text().replace('"w10"', '"x"').replace('"w11"', '"w10"'))
    found = diff(saved("llama"), tmp_path / "after")
    assert [found.tokens[kind].first for kind in ("added", "removed", "renumbered")] == [["x"], ["w11"], ["w10"]]
    assert "The tokenizers differ: 2 of the ids stand for other tokens" in found.notices[0]


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("qwen3", lambda state: state | {"lm_head.weight": state[EMBEDDING]}),
        ("qwen3", lambda state: {name.removeprefix("model."): tensor for name, tensor in state.items()}),
        ("gpt2", lambda state: {name.removeprefix("transformer."): tensor for name, tensor in state.items()}),
        ("llama", lambda state: {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}),
    ],
)
def test_the_same_weights_under_other_names_are_unchanged(saved, tmp_path, kind, edit):
    other = edited(saved(kind), tmp_path / "other", edit)
    for found in (diff(saved(kind), other), diff(other, saved(kind))):
        assert (found.added, found.removed, {one.relative_change for one in found.tensors}) == ([], [], {0})


def test_a_vision_towers_layers_are_not_taken_for_the_text_models():
    text = [f"model.layers.{layer}.q.weight" for layer in range(5)]
    seeing = [f"language_model.{name}" for name in text[:4]] + ["vision.encoder.layers.4.q.weight"]
    assert names.pair(text, seeing) == dict(zip(text[:4], seeing, strict=False))


def test_experts_share_a_cell_and_many_layers_wrap(saved, tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    after = edited(saved("qwen3_moe"), tmp_path / "after", lambda state: state | {name: 2 * state[name]})
    found = diff(saved("qwen3_moe"), after)
    (cell,) = ChangeMap(found).ranked()
    assert (cell.name, len(cell.changes)) == ("model.layers.1.mlp.experts.*.up_proj.weight", 4)
    assert cell.relative_change == pytest.approx(0.5, rel=0.05)
    deep = [msgspec.structs.replace(found.tensors[0], name=f"model.layers.{layer}.w") for layer in range(126)]
    blocks = ChangeMap(msgspec.structs.replace(found, tensors=deep)).blocks(78)
    assert [(block.layers[0], block.layers[-1]) for block in blocks] == [(0, 41), (42, 83), (84, 125)]


def test_what_cannot_be_compared_is_refused(saved, tmp_path):
    llama = saved("llama")
    assert "They are LlamaForCausalLM and GPT2LMHeadModel" in str(refusal(diff, llama, saved("gpt2")))
    wider = tiny.save(tmp_path / "wider", "llama", hidden_size=64)
    assert "is 250×48 in the first and 250×64 in the second" in str(refusal(diff, llama, wider))
    packed = edited(llama, tmp_path / "packed", quantization_config={"quant_method": "gptq", "bits": 4})
    assert "is quantized (GPTQ 4-bit)" in str(refusal(diff, llama, packed))
    assert "is not an adapter" in str(refusal(diff, None, llama))


def test_a_model_type_that_transformers_lacks_is_compared_as_stored(saved, tmp_path):
    after = edited(saved("llama"), tmp_path / "after", lambda state: state | {UP: 3 * state[UP]}, model_type="mine")
    found = diff(saved("llama"), after)
    assert by_name(found)[UP].relative_change == pytest.approx(2)
    assert found.config == {"model_type": ValueChange("llama", "mine")}


def trained(folder, base, seed=0, vocabulary=None, **settings):
    """Save an adapter all of whose weights have moved, and return the weights of peft's own merge."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().state_dict()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 5}}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "up_proj", "lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"], "vocabulary": 260}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", {"trainable_token_indices": [3, 200]}),
        ("gpt2", {"bias": "all", "lora_bias": True}),
        ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
    ],
)
def test_an_adapters_update_is_that_of_pefts_merge(saved, tmp_path, kind, settings):
    base, merged = tiny.model(kind).state_dict(), trained(tmp_path / "lora", saved(kind), **settings)
    found = diff(None, tmp_path / "lora")
    expected = {name: float((merged[name][: len(old)] - old).norm()) for name, old in base.items()}
    actual = dict.fromkeys(base, 0) | {one.name: one.difference_norm for one in found.tensors}
    assert actual == pytest.approx(expected, rel=1e-4)
    assert (found.before, found.added, found.removed) == (saved(kind), [], [])


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_an_update_of_experts_is_given_for_the_tensors_as_they_are_stored(saved, tmp_path, kind):
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    merged = trained(tmp_path / "lora", saved(kind), target_modules=["q_proj"], target_parameters=parameters)
    tiny.model(kind).save_pretrained(tmp_path / "merged", state_dict=merged)
    assert diff(None, tmp_path / "lora").relative_change > 0.1
    found = diff(tmp_path / "merged", tmp_path / "lora")
    assert (found.added, found.removed, found.relative_change) == ([], [], pytest.approx(0, abs=1e-6))


def test_an_update_of_a_tied_embedding_leaves_the_output_layer_alone(saved, tmp_path):
    """That is what the adapter computes. peft's merge would change both, so it is given an untied copy."""
    untie = {"edit": lambda state: state | {"lm_head.weight": state[EMBEDDING]}, "tie_word_embeddings": False}
    untied = edited(saved("qwen3"), tmp_path / "untied", **untie)
    merged = trained(tmp_path / "lora", untied, target_modules=["embed_tokens"])
    changes = by_name(diff(None, tmp_path / "lora", base=saved("qwen3")))
    assert changes[EMBEDDING].relative_change == pytest.approx(relative(merged["lm_head.weight"], merged[EMBEDDING]))
    assert "lm_head.weight" not in changes


def test_the_work_for_an_adapter_is_linear_in_the_layers(tmp_path):
    def calls(layers):
        base, lora = tmp_path / f"base-{layers}", tmp_path / f"lora-{layers}"
        tiny.model("llama", num_hidden_layers=layers).save_pretrained(base)
        trained(lora, base)
        with cProfile.Profile() as profile:
            diff(None, lora)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # This one imports what the others need.
    one, five, nine = map(calls, (1, 5, 9))
    assert nine - five == pytest.approx(five - one, rel=0.1)


def test_two_adapters_are_compared_as_merged(saved, tmp_path):
    base = tiny.model("llama").state_dict()
    first, second = (trained(tmp_path / f"r{rank}", saved("llama"), seed=rank, r=rank) for rank in (2, 4))
    found = diff(tmp_path / "r2", tmp_path / "r4")
    up = by_name(found)[UP]
    expected = [relative(old[UP], new[UP]) for old, new in ((first, second), (base, first), (base, second))]
    assert [up.relative_change, up.before_update, up.after_update] == pytest.approx(expected, rel=1e-4)
    assert found.adapter_config == {"r": ValueChange(2, 4)}


def test_an_adapter_whose_base_has_moved_goes_on_the_one_that_is_named(saved, tmp_path):
    lora, expected = tmp_path / "lora", trained(tmp_path / "lora", saved("llama"))[UP]
    update_json(lora / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert "--base MODEL" in str(refusal(diff, None, lora))
    for found in (diff(saved("llama"), lora), diff(None, lora, base=saved("llama"))):
        wanted = relative(tiny.model("llama").state_dict()[UP], expected)
        assert by_name(found)[UP].relative_change == pytest.approx(wanted, rel=1e-4)


def test_an_adapter_that_is_not_a_plain_update_is_refused(saved, tmp_path):
    trained(tmp_path / "pissa", saved("llama"), init_lora_weights="pissa")
    assert "init_lora_weights='pissa' changes its base too" in str(refusal(diff, None, tmp_path / "pissa"))
    get_peft_model(tiny.model("llama"), IA3Config()).save_pretrained(tmp_path / "ia3")
    assert "peft_type is 'IA3'" in str(refusal(diff, saved("llama"), tmp_path / "ia3"))


def test_inspect_describes_an_adapter(saved, tmp_path):
    settings = {"target_modules": r".*\.(q|up)_proj", "rank_pattern": {"q_proj": 2}, "modules_to_save": ["lm_head"]}
    trained(tmp_path / "lora", saved("llama"), **settings)
    description, _ = summary.describe(EngineOptions(model=str(tmp_path / "lora")))
    stored = load_file(tmp_path / "lora/adapter_model.safetensors")
    adapter = description.adapter
    assert {one.name: one.shape for one in adapter.tensors} == {name: list(one.shape) for name, one in stored.items()}
    assert adapter.parameters == sum(map(torch.numel, stored.values()))
    facts = dict(describe_adapter(adapter, description.parameters))
    assert (facts["Rank"], facts["Alpha"], facts["Targets"]) == ("4; 2 for q_proj", "12", "lm_head, q_proj, up_proj")


def test_an_adapter_goes_on_the_revision_of_the_base_that_was_named(saved, tmp_path, hub):
    hub.add("team/base", saved("llama"))
    adapter, _ = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    assert "no such revision" in refusal(diff, None, adapter, base="team/base", base_revision="no-such-tag")
