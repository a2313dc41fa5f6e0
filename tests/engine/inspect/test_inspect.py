"""Every number of the explorer, against plain transformers or safetensors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.driving import ROOT, SMOL, chatting, tpuchat, tpuchat_json
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.inspect import tensor_stats, tokens
from tpuchat.engine.inspect.summary import describe
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import LayerGuess, Lens
from tpuchat.protocol.records import Turn
from tpuchat.tui.dashboard import reply as latest_reply


def with_many_tensors(folder, count):
    shutil.copytree(ROOT / "tests/fixtures/qwen3-30b-a3b", folder)
    names = (f"model.layers.{n // 2000}.mlp.experts.{n % 2000}.up_proj.weight" for n in range(count))
    header = json.dumps(
        {name: {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n, name in enumerate(names)}
    )
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(count))
    return str(folder)


@pytest.mark.slow
def test_a_sharded_model_on_the_hub_is_inspected_from_its_headers_alone(hub, tmp_path):
    model, folder = tiny.model("qwen3_moe"), tmp_path / "moe"
    model.save_pretrained(folder, max_shard_size="200KB")
    tiny.tokenizer().save_pretrained(folder)
    hub.add("team/moe", folder, **{"README.md": b"---\nlicense: mit\n---\n# Card \x1b[2J"})
    found = tpuchat_json("inspect", "team/moe", "--tp", 2)
    shards = list(folder.glob("*.safetensors"))
    stored = {name: list(tensor.shape) for shard in shards for name, tensor in load_file(shard).items()}
    assert len(shards) > 1
    assert {tensor["name"]: tensor["shape"] for tensor in found["tensors"]} == stored
    assert max(size for name, _, size in hub.served if name.endswith(".safetensors")) < 4000
    expected = {
        "architecture": "Qwen3MoeForCausalLM",
        "parameters": model.num_parameters(),
        "active_parameters": model.num_parameters() - 2 * 2 * 3 * 48 * 48,  # Two idle experts in each of two layers.
        "layers": 2,
        "heads": 4,
        "kv_heads": 2,
        "tied_weights": False,
        "max_positions": 16384,
        "cache_bytes_per_token": 2 * 2 * 2 * 16 * 2,
        "license": "mit",
        "chat_template": tiny.TEMPLATE,
    }
    assert {name: found[name] for name in expected} == expected
    rows = {row["path"]: row for row in found["modules"]}
    query = rows["model.layers.*.self_attn.q_proj.weight"]
    assert (query["repeats"], query["style"], query["shard_shape"]) == (2, "colwise", [32, 48])
    assert sum(row["elements"] for row in rows.values() if row["depth"] == 0) == model.num_parameters()


@pytest.mark.slow
def test_what_is_not_a_language_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit", "architectures": ["ViTForImageClassification"]}')
    assert "not a causal language model" in tpuchat("inspect", tmp_path, status=2).stderr


def test_a_hundred_thousand_tensors_fold_into_one_row(tmp_path):
    description, tensors = describe(EngineOptions(model=with_many_tensors(tmp_path / "many", 100_000)))
    assert len(tensors) == 100_000
    assert [(row.repeats, row.style) for row in description.modules] == [(100_000, "moe_tp_experts")]


def test_a_config_alone_is_enough():
    description, _ = describe(EngineOptions(model=str(ROOT / "tests/fixtures/qwen3-8b")))
    assert description.parameters == 8_190_735_360
    assert "no safetensors headers" in description.notices[0]


def test_a_tensors_statistics_leave_out_and_count_what_is_not_finite():
    model = tiny.model("llama")
    weight = model.lm_head.weight
    weight[0, :3] = torch.tensor([torch.nan, torch.nan, torch.inf])
    stats, finite = tensor_stats.measure(model, "lm_head.weight", ControlGroup()), weight[weight.isfinite()].double()
    assert (stats.count, stats.nans, stats.infinities) == (weight.numel(), 2, 1)
    expected = [finite.min(), finite.max(), finite.mean(), finite.std(correction=0)]
    assert [stats.min, stats.max, stats.mean, stats.deviation] == pytest.approx([*map(float, expected)])
    assert stats.histogram == finite.histc(tensor_stats.BINS).long().tolist()


def test_tokens_come_with_their_bytes_and_the_templates_own_text_is_marked():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    vocabulary = Vocabulary(tokenizer, frozenset())
    pieces = tokens.tokenize(vocabulary, "ok 🫠 鬱\n")
    assert [piece.id for piece in pieces] == tokenizer.encode("ok 🫠 鬱\n")
    assert b"".join(bytes.fromhex(piece.hex) for piece in pieces) == "ok 🫠 鬱\n".encode()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)["input_ids"]
    pieces = tokens.explain(vocabulary, ids, [Turn("user", "a")])
    assert [piece.text for piece in pieces if not piece.injected] == ["a"]
    assert {piece.text for piece in pieces if piece.special} == {"<|im_start|>", "<|im_end|>"}


async def test_the_lens_is_each_layers_prediction_and_an_alternative_goes_on_from_the_cache(warm):
    model = tiny.reference(warm["model"])[0]
    async with chatting(**warm, max_new_tokens=8, logprobs=3) as chat:
        reply = await chat.say("w9 w10")
        before = reply.prompt_token_ids + reply.token_ids[:4]
        layers = await chat.client.ask(Lens(before, reply.token_ids[4]), list[LayerGuess])
        after_first_layer = model(torch.tensor([before]), output_hidden_states=True).hidden_states[1][0, -1]
        expected = [
            model.lm_head(model.model.norm(after_first_layer)).detach().log_softmax(0),
            tiny.logprobs(model, before),
        ]
        assert [layer.top[0].id for layer in layers] == [int(row.argmax()) for row in expected]
        assert [one.chosen_logprob for one in layers] == pytest.approx(
            [float(row[reply.token_ids[4]]) for row in expected], abs=1e-3
        )

        other = reply.logprobs[4].top[1]
        branch = await chat.finished(chat.tree.branch_at(chat.conversation.branch[-1], 4, other))
        assert branch.token_ids == [*reply.token_ids[:4], other.id, *tiny.greedy(model, [*before, other.id], 8)]
        assert (branch.cached_tokens, branch.input_tokens) == (len(before), len(before) + 1)
        shown = "\n".join(line.plain for line in latest_reply.draw(chat, 60))
        assert f"{len(before) + 1} tokens, {len(before)} cached" in shown
        assert (reply.forced_tokens, branch.forced_tokens) == (0, 5)
        assert len(chat.conversation.siblings(chat.conversation.branch[-1])) == 2
