"""The weights that answer are the weights on disk, and an adapter changes with no restart."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import tiny
from tests.support.driving import chatting, tpuchat, tpuchat_json
from tests.support.loading import load
from tests.support.piloting import using
from tpuchat.errors import Failure

slow = pytest.mark.slow


def rank_pids():
    return tpuchat_json("engine", "status")["pids"]


def save_as_bin(folder, seed, **options):
    tiny.save(folder, "llama", seed=seed, **options)
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model("llama", seed).state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"])
def test_a_file_that_is_overwritten_in_place_does_not_change_a_loaded_model(tmp_path, saved, file):
    for seed in (0, 1):
        folder = tmp_path / str(seed)
        if file == "model.safetensors":
            tiny.save(folder, "llama", seed=seed)
        elif file == "pytorch_model.bin":
            save_as_bin(folder, seed)
        else:
            tiny.save_adapter(folder, saved("llama"), seed)
    model = load(tmp_path / "0")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    shutil.copyfile(tmp_path / "1" / file, tmp_path / "0" / file)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@slow
def test_a_checkpoint_saved_into_the_folder_of_a_warm_engine_answers_the_next_request(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama")
    ask = ["ask", "w9", "-m", folder, "--device=cpu", "--compile=never", "--keep", "--max-new-tokens=8"]
    first = tpuchat_json(*ask)
    tiny.save(folder, "llama", seed=1)
    second = tpuchat_json(*ask)
    assert second["token_ids"] == tiny.greedy(tiny.model("llama", 1), second["prompt_token_ids"], 8)
    assert second["token_ids"] != first["token_ids"]
    assert any("have changed" in notice for notice in second["notices"])
    assert not any("have changed" in notice for notice in tpuchat_json(*ask)["notices"])

    weights, pids = Path(folder, "model.safetensors"), rank_pids()
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1000])  # As a save that ran out of disk leaves it.
    assert "is cut short" in tpuchat(*ask, status=2).stderr
    assert rank_pids() == pids
    weights.write_bytes(whole)
    assert tpuchat_json(*ask)["token_ids"] == second["token_ids"]
    assert rank_pids() != pids


@slow
async def test_the_app_says_that_the_files_have_changed_and_one_key_loads_them(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama")
    async with using(model=folder) as user:
        await user.say("w9")
        tiny.save(folder, "llama", seed=1)
        await user.sees("The files of model have changed", "Ctrl+L")
        await user.press("ctrl+l")
        await user.sees("being loaded again")
        await user.until(lambda: user.session.engine.loaded and "Ctrl+L" not in user.screen)
        reply = await user.say("w10")
    assert reply.token_ids == tiny.greedy(tiny.model("llama", 1), reply.prompt_token_ids, 6)


async def assert_answers_as(chat, model):
    """The next reply is this model's, and owes nothing to the cache of the one before."""
    reply = await chat.say("w9")
    assert reply.token_ids == tiny.greedy(model, reply.prompt_token_ids, 8)
    assert reply.cached_tokens == 0


async def assert_hot_swaps(chat, base, folder):
    """`chat` has the adapter `folder / "lora"` loaded, and nothing left to compile."""
    await chat.say("w9")
    pids, compiles = rank_pids(), list(chat.engine.compiles)

    _, retrained = tiny.save_adapter(folder / "lora", base, seed=1)
    await chat.change({"adapter": str(folder / "lora")})
    await assert_answers_as(chat, retrained)
    _, retrained = tiny.save_adapter(folder / "lora", base, seed=2)  # This time the message alone must notice.
    await assert_answers_as(chat, retrained)
    path, smaller = tiny.save_adapter(folder / "smaller", base, r=2, target_modules=["v_proj"], use_rslora=True)
    await chat.change({"adapter": path})
    await assert_answers_as(chat, smaller)
    await chat.change({"adapter": "off"})
    await assert_answers_as(chat, tiny.reference(base)[0])
    assert (rank_pids(), chat.engine.compiles) == (pids, compiles)


@slow
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.extended), "tpu"])
async def test_a_lora_that_fits_in_place_of_the_last_compiles_nothing(saved, tmp_path, request, device):
    simulator = request.getfixturevalue("tpu") if device == "tpu" else None
    adapter, _ = tiny.save_adapter(tmp_path / "lora", base := saved("llama"))
    settings = {"device": device, "dtype": "float32", "compile": "always", "context": 128, "max_new_tokens": 8}
    async with chatting(model=base, adapter=adapter, **settings) as chat:
        await chat.ready()
        if simulator:
            simulator.take_counts()
        await assert_hot_swaps(chat, base, tmp_path)
        assert not simulator or simulator.take_counts()["compile"] == 0

        # A larger rank has other shapes, so it compiles, but in the same process.
        pids = rank_pids()
        path, larger = tiny.save_adapter(tmp_path / "larger", base, r=8)
        await chat.change({"adapter": path})
        await assert_answers_as(chat, larger)
        assert rank_pids() == pids
        assert not any(one.unexpected for one in chat.engine.compiles)


@slow
async def test_any_other_change_of_adapter_keeps_the_process_and_leaves_no_trace_of_the_last(saved, tmp_path):
    kinds = {
        "lora": {},
        "more layers": {"target_modules": "all-linear"},
        "dora": {"use_dora": True},
        "with a head": {"modules_to_save": ["lm_head"]},
    }
    async with chatting(model=(base := saved("llama")), max_new_tokens=8) as chat:
        await chat.say("w9")
        pids = rank_pids()
        for seed, (name, changes) in enumerate(kinds.items()):
            path, adapted = tiny.save_adapter(tmp_path / name, base, seed, **changes)
            await chat.change({"adapter": path})
            await assert_answers_as(chat, adapted)
        await chat.change({"adapter": "off"})
        await assert_answers_as(chat, tiny.reference(base)[0])

        (weights := Path(path, "adapter_model.safetensors")).write_bytes(weights.read_bytes()[:-100])
        with pytest.raises(Failure, match="adapter_model"):
            await chat.change({"adapter": path})
        tiny.assert_greedy(await chat.say("w10"), base)
        assert rank_pids() == pids
