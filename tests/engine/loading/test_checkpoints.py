"""Adapters, quantized checkpoints and Hub kernels."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks import as_gguf
from tests.support import backends, tiny
from tests.support.driving import SMOL, chatting, refusal
from tests.support.loading import load, prepare
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.catalog import local
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.locate import locate
from tpuchat.client import process
from tpuchat.engine.inspect.summary import describe
from tpuchat.engine.loading import weights
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.session.compare import compare, keep

KERNEL = """
import torch

class layers:
    class RMSNorm(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
"""


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def lora(saved, tmp_path):
    return tiny.save_adapter(tmp_path / "lora", saved("llama"))


def without(package, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == package else find(name, *rest))


@pytest.mark.slow
def test_an_adapter_given_as_the_model_finds_its_base_and_gives_pefts_tokens_compiled(lora, saved):
    folder, reference = lora
    loop = Loop(load(folder), backends.cpu(draft_tokens=0))
    turns = loop.play()
    assert (loop.notices, [one.kind for one in loop.compiles]) == ([], ["decode"])
    assert_tokens_are_transformers(turns, reference)
    assert turns[0][1] != tiny.greedy(tiny.reference(saved("llama"))[0], turns[0][0], 10)


def test_an_adapter_from_the_hub(lora, saved, hub):
    hub.add("team/lora", lora[0])
    assert tiny.greedy(load(saved("llama"), adapter="team/lora"), [9], 8) == tiny.greedy(lora[1], [9], 8)


@pytest.mark.parametrize(
    "changes", [{"hidden_size": 64}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"kind": "gpt2"}]
)
def test_an_adapter_for_another_base_is_refused_before_loading(lora, saved, tmp_path, changes):
    other = tiny.save(tmp_path / "other", **{"kind": "llama"} | changes)
    message = refusal(prepare, other, adapter=lora[0])
    assert "does not fit" in message
    assert f"It was trained on {saved('llama')}" in message


def test_a_missing_extra_gets_its_install_command(lora, saved, monkeypatch):
    without("peft", monkeypatch)
    assert "pip install 'peft" in refusal(prepare, lora[0])
    without("kernels", monkeypatch)
    assert "pip install 'kernels" in refusal(load, saved("llama"), kernels=True)


@pytest.mark.slow
async def test_adapters_change_mid_chat_and_compare_with_none(lora, saved, tmp_path):
    (folder, adapted), base = lora, saved("llama")
    async with chatting(model=folder, max_new_tokens=8) as chat:
        prompt = (await chat.say("w9")).prompt_token_ids
        pid = process.running_pid()
        with pytest.raises(Failure, match="does not fit"):
            await chat.change({"adapter": tiny.save_adapter(tmp_path / "wrong", saved("glm4"))[0]})
        assert process.running_pid() == pid

        comparison = await compare(chat, {"adapter": "off"})
        on, off = comparison.first, comparison.second
        assert (on.label, off.label) == ("llama + lora", "llama")
        assert on.reply.token_ids == tiny.greedy(adapted, prompt, 8)
        assert (off.reply.cached_tokens, off.reply.setup.adapter) == (0, None)
        tiny.assert_greedy(off.reply, base)
        await keep(chat, off)
        assert (chat.conversation.branch[-1], chat.controller.adapters, chat.settings.sampling.seed) == (
            off.message,
            [folder],
            None,
        )


@pytest.mark.slow
async def test_a_gguf_file_gives_transformers_tokens(tmp_path, with_a_real_tokenizer):
    file = as_gguf.convert(with_a_real_tokenizer, tmp_path / "smol-q8.gguf", "Q8_0")
    async with chatting(model=str(file), max_new_tokens=8) as chat:
        reply = await chat.say("What is the capital of France?")
        plan = chat.engine.loaded.plan
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    assert reply.token_ids == tiny.greedy(reference, reply.prompt_token_ids, 8)
    assert (
        reply.prompt_token_ids
        == AutoTokenizer.from_pretrained(with_a_real_tokenizer).apply_chat_template(
            [{"role": "user", "content": "What is the capital of France?"}], add_generation_prompt=True
        )["input_ids"]
    )
    assert plan.quantization == "GGUF Q8_0"
    weights.prepare_host(prepare(file, tp=2), lambda _: None)  # The ranks of a group load this copy.
    torch.testing.assert_close(load_file(weights.folder_of_copy() / "model.safetensors"), reference.state_dict())
    assert 0.9 * file.stat().st_size < plan.quantized_bytes < file.stat().st_size


@pytest.fixture
def with_a_real_tokenizer(tmp_path):
    """A tiny model with a small tokenizer of SmolLM2's kind, which GGUF can hold."""
    folder = tmp_path / "source"
    tokenizer = AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator(["What is the capital?"], 300)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    tiny.model("llama", **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_gguf_repo_is_told_apart_by_file_and_a_cut_file_is_refused(hub, tmp_path):
    (tmp_path / "empty").mkdir()
    hub.add("team/packed", tmp_path / "empty", **{"q4.gguf": b"GGUF\3\0\0\0\7", "q8.gguf": b"GGUF"})
    assert "such as team/packed/q4.gguf" in refusal(locate, "team/packed")
    assert "not a whole GGUF file" in refusal(prepare, "team/packed/q4.gguf")
    for name in ("q4", "q8"):
        fetch_weights(locate(f"team/packed/{name}.gguf"), lambda *_: None)
    assert local.delete("team/packed/q4.gguf") == 9
    assert [one.model for one in local.find()] == ["team/packed/q8.gguf"]


@pytest.mark.slow
async def test_bitsandbytes_runs_on_a_cpu_and_is_counted_by_its_real_bytes(tmp_path):
    plain, packed = tiny.save(tmp_path / "plain", "llama", hidden_size=64, intermediate_size=128), tmp_path / "packed"
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=four_bits, device_map="cpu").save_pretrained(packed)
    tiny.tokenizer().save_pretrained(packed)
    description, tensors = describe(EngineOptions(model=str(packed)))
    assert description.quantization == "bitsandbytes 4-bit"
    assert description.parameters == tiny.reference(plain)[0].num_parameters()
    assert prepare(packed).plan.weight_bytes_per_rank == [sum(one.bytes for one in tensors)]
    assert "a TPU cannot run yet" in refusal(weights.require_loadable, prepare(packed, "v6e"))
    assert "one chip only" in refusal(lambda: prepare(packed, tp=2).plan)
    async with chatting(model=str(packed), compile="always", max_new_tokens=8) as chat:
        reply = await chat.say("w9 w10")
        assert (chat.engine.loaded.loop, chat.engine.compiles) == ("static", [])
        assert any("runs eagerly" in notice for notice in chat.observer.notices)
    reference = AutoModelForCausalLM.from_pretrained(packed, device_map="cpu")
    assert reply.token_ids == tiny.greedy(reference, reply.prompt_token_ids, 8)


@pytest.mark.parametrize(
    ("settings", "scheme", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "AWQ 4-bit", "pip install"),
        ({"quant_method": "gptq", "bits": 4}, "GPTQ 4-bit", "package that is missing"),
        ({"quant_method": "home_made"}, "home_made", "transformers does not know"),
    ],
)
def test_a_scheme_that_cannot_run_is_named_before_the_download(saved, tmp_path, hub, settings, scheme, message):
    folder = Path(shutil.copytree(saved("llama"), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    hub.add("team/packed", folder, **{"config.json": json.dumps(config).encode()})
    assert prepare("team/packed").plan.quantization == scheme
    assert message in refusal(load, "team/packed")
    assert max(size for name, _, size in hub.served if name == "model.safetensors") < 4000


def test_the_layers_that_a_kernel_really_replaced_are_counted(tmp_path):
    from kernels import LocalLayerRepository, use_kernel_mapping

    package = tmp_path / "norm/build/torch-universal"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(KERNEL)
    metadata = {
        "name": "norm",
        "id": "_norm_cpu_0",
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": "cpu"},
    }
    (package / "metadata.json").write_text(json.dumps(metadata))
    assert weights.swap_in_kernels(tiny.model("gpt2")) == {}
    model = tiny.model("llama")
    with use_kernel_mapping({"RMSNorm": {"cpu": LocalLayerRepository(tmp_path / "norm", layer_name="RMSNorm")}}):
        assert weights.swap_in_kernels(model) == {"LlamaRMSNorm": 5}
    assert_tokens_are_transformers(Loop(model, backends.cpu(), "never").play(), tiny.model("llama"))
