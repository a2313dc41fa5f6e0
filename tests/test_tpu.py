"""The TPU path, on the real torch_tpu runtime. Compiles, launches and copies are counted below it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.driving import ROOT, chatting, play_models, tpuchat, tpuchat_json
from tests.support.loop import assert_tokens_are_transformers
from tpuchat import chips
from tpuchat.protocol.queries import LayerGuess, Lens, MeasureTensor, TensorStats

pytestmark = pytest.mark.slow
ON_TPU = {"device": "auto", "dtype": "float32", "compile": "always", "context": 512, "max_new_tokens": 12}


def assert_greedy(reply, folder):
    assert reply.token_ids == tiny.greedy(tiny.reference(folder)[0], reply.prompt_token_ids, len(reply.token_ids))


@pytest.mark.parametrize("kinds", [tiny.REQUIRED_KINDS[:5], tiny.REQUIRED_KINDS[5:]])
def test_every_kind_of_model_gives_transformers_tokens_with_no_late_compile(tpu, saved, tmp_path, kinds):
    results = play_models(tmp_path, "tpu", "always", [(saved(kind), {}) for kind in kinds])
    for kind, result in zip(kinds, results, strict=True):
        assert (kind, result["notices"], result["unexpected"]) == (kind, [], [])
        assert_tokens_are_transformers(result["turns"], tiny.reference(saved(kind))[0])


async def test_a_chat_on_one_chip_compiles_nothing_and_keeps_to_its_budget(tpu, saved):
    async with chatting(model=saved("qwen3"), logprobs=20, **ON_TPU) as chat:
        loaded = await chat.ready()
        assert (loaded.setup.device, loaded.setup.tp_size, loaded.loop) == ("tpu", 1, "static")
        assert "Using TPU v5p: 4 TPU chips found. Taking 1 chip: the fewest" in chat.observer.notices[0]
        warm_up = list(chat.engine.compiles)
        assert [one.kind for one in warm_up] == ["eager", "prefill", "decode", "sample", "prefill"]
        assert sum(one.programs for one in warm_up) <= tpu.take_counts()["compile"]

        for length in (33, 40, 60):
            assert_greedy(await chat.say(tiny.words(length, seed=length)), saved("qwen3"))
        chat.edit(chat.conversation.branch[2], tiny.words(150))
        assert_greedy(await chat.finished(chat.conversation.branch[-1]), saved("qwen3"))
        assert tpu.take_counts()["compile"] == 0

        sampling = {"temperature": 0.9, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 5}
        await chat.change(sampling | {"max_new_tokens": 50})
        sampled = await chat.finished(chat.regenerate())
        counts = tpu.take_counts()
        assert counts["compile"] == 0
        assert 50 <= counts["launch"] <= 2 * 50
        assert 0 < counts["fetch"] <= 200 * 50
        assert len(sampled.logprobs[0].top) == 20
        assert chat.engine.compiles == warm_up

        stats = await chat.link.ask(MeasureTensor("model.norm.weight"), TensorStats)
        assert (stats.count, stats.mean) == (48, 1)
        layers = await chat.link.ask(Lens(sampled.prompt_token_ids, sampled.token_ids[0]), list[LayerGuess])
        assert layers[-1].chosen_logprob == pytest.approx(sampled.logprobs[0].logprob, abs=1e-3)
        assert [one.kind for one in chat.engine.compiles[len(warm_up) :]] == ["lens"]
        tpu.take_counts()
        again = await chat.finished(chat.regenerate())
        assert (again.token_ids, again.cached_tokens) == (sampled.token_ids, len(again.prompt_token_ids) - 1)
        assert tpu.take_counts()["compile"] == 0

        [reading] = chat.engine.ranks
        assert (reading.used_bytes, reading.total_bytes, reading.duty_cycle) == (3 * chips.GIB, 95 * chips.GIB, None)


def test_a_second_start_loads_its_programs_and_a_corrupt_cache_costs_only_a_notice(tpu, saved, home, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")

    def start():
        reply = tpuchat_json("ask", tiny.words(40), "-m", saved("llama"), "--max-new-tokens", 6, "--context", 512)
        return reply, tpu.take_counts()["compile"]

    (first, cold), (second, warm) = start(), start()
    assert (first["device"], first["dtype"]) == ("tpu", "bfloat16")
    assert warm <= cold / 5
    assert [one["cached"] for one in first["compiles"]] == [False] * 4
    assert [one["cached"] for one in second["compiles"]] == [True] * 4
    for file in (home / "cache").rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:40])
    third, _ = start()
    assert first["token_ids"] == second["token_ids"] == third["token_ids"]
    assert not any(one["cached"] for one in third["compiles"])
    assert any("compile cache" in notice for notice in third["notices"])


def test_a_busy_chip_names_its_holder_and_nothing_moves_to_the_cpu(tpu, saved):
    refusal = {"TPU_SIM_REFUSE": f"The TPU is already in use by process with pid {os.getpid()}."}
    failed = tpuchat("ask", "w9", "-m", saved("llama"), status=1, env=refusal)
    assert f"The TPU is busy: it is held by {chips.process(os.getpid())}" in failed.stderr
    assert failed.stdout == ""


async def test_two_kv_heads_on_four_chips(tpu, saved):
    async with chatting(model=saved("glm4"), tp=4, **ON_TPU) as chat:
        loaded = await chat.ready()
        assert loaded.plan.rules["model.layers.*.self_attn.k_proj"].shard_shape == [16, 48]
        tpu.take_counts()
        for length in (5, 70):
            assert_greedy(await chat.say(tiny.words(length)), saved("glm4"))
        assert_greedy(await chat.finished(chat.regenerate()), saved("glm4"))
        assert tpu.take_counts()["compile"] == 0
        assert {one.rank for one in chat.engine.compiles} == {0, 1, 2, 3}


def test_tied_and_expert_models_on_two_chips(tpu, saved, tmp_path):
    kinds = ["qwen3", "qwen3_moe"]
    results = play_models(tmp_path, "tpu", "auto", [(saved(kind), {}) for kind in kinds], ranks=2)
    for kind, result in zip(kinds, results, strict=True):
        assert (result["notices"], result["unexpected"], result["real"]) == ([], [], result["predicted"])
        assert_tokens_are_transformers(result["turns"], tiny.reference(saved(kind))[0])


def lower(tpu, folder, *arguments):
    folder.mkdir()
    settings = os.environ | {"TPU_SIM_KEEP_LOWERING": "1"}
    command = [sys.executable, "-m", "tests.tpu_sim.lower", folder, *arguments]
    subprocess.run(command, cwd=ROOT, env=settings, check=True)
    return sorted(folder.iterdir())


def test_libtpu_compiles_the_prefill_decode_and_sampling_programs(tpu, saved, tmp_path):
    programs = lower(tpu, tmp_path / "programs", saved("qwen3"), "2048", "all")
    assert [program.stem.partition("-")[0] for program in programs] == ["decode"] * 2 + ["prefill"] * 2 + ["sample"]
    for chip in ("v5e", "v6e"):
        assert [type(result) for result in tpu.compile_for_chip(chip, programs)] == [int] * 5


def test_the_planner_agrees_with_libtpu_on_a_full_size_model(tpu, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/qwen3-8b", tmp_path / "qwen3-8b")
    programs = lower(tpu, tmp_path / "programs", folder, "4096", "decode")
    fitting, too_small = (tpuchat_json("plan", folder, "--chip", chip, "--tp", 1) for chip in ("v6e", "v5e"))
    [compiled], [refusal] = (tpu.compile_for_chip(chip, programs) for chip in ("v6e", "v5e"))
    print(f"libtpu: {compiled:,} bytes; planner: {fitting['needed_bytes']:,}")
    assert (fitting["fits"], too_small["fits"]) == (True, False)
    assert fitting["needed_bytes"] == pytest.approx(compiled, rel=0.1)
    assert "hbm" in refusal.lower()
