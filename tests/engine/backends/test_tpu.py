"""The TPU path, on the real torch_tpu runtime. Compiles, launches and copies are counted below it."""

import ast
import os
import subprocess
import sys

import pytest
from transformers import WatermarkingConfig

from tests.support import backends, tiny, views
from tests.support.driving import ROOT, chatting, play_models, tpuchat, tpuchat_json
from tests.support.loop import Loop, assert_tokens_are_transformers
from tests.support.tiny import assert_greedy
from tests.tpu_sim import HAS_LIBTPU
from tpuchat import chips
from tpuchat.protocol.queries import CheckCacheInPlace, LayerGuess, Lens, MeasureTensor, TensorStats, WindowScore
from tpuchat.session.lens import layers_at

pytestmark = pytest.mark.slow
ON_TPU = {"device": "auto", "dtype": "float32", "compile": "always", "context": 512, "max_new_tokens": 12}


def test_every_kind_of_model_gives_transformers_tokens_with_no_late_compile(tpu, saved, tmp_path):
    kinds = [
        "gemma2",
        "gpt_oss",
        "deepseek_v3",
        "qwen3_5",
        "gpt2",
    ]  # The tests below run Llama, Qwen3, Glm4 and Qwen3Moe.
    results = play_models(tmp_path, "tpu", "always", [(saved(kind), {}) for kind in kinds])
    for kind, result in zip(kinds, results, strict=True):
        assert (kind, result["notices"], result["unexpected"]) == (kind, [], [])
        assert_tokens_are_transformers(result["turns"], tiny.reference(saved(kind))[0])


async def test_a_chat_on_one_chip_compiles_nothing_and_keeps_to_its_budget(tpu, saved):
    async with chatting(model=saved("qwen3"), logprobs=20, **ON_TPU) as chat:
        loaded = await chat.ready()
        assert (loaded.setup.device, loaded.setup.tp_size, loaded.loop) == ("tpu", 1, "static")
        assert "Using TPU v5p: 4 TPU chips found. Taking 1 chip, the fewest" in chat.observer.notices[0]
        assert (chat.engine.placed.hardware.chip_numbers, chat.engine.placed.chips) == ([0, 1, 2, 3], [0])
        warm_up = list(chat.engine.compiles)
        assert [one.kind for one in warm_up] == ["eager", "prefill", "decode", "prefill", "verify"]
        assert sum(one.programs for one in warm_up) <= tpu.take_counts()["compile"]

        for length in (33, 40, 60):
            assert_greedy(await chat.say(tiny.words(length, seed=length)), saved("qwen3"))
        chat.edit(chat.conversation.branch[2], tiny.words(170))
        assert_greedy(await chat.finished(chat.conversation.branch[-1]), saved("qwen3"))
        assert tpu.take_counts()["compile"] == 0

        sampling = {"temperature": 0.9, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 5}
        await chat.change(sampling | {"max_new_tokens": 50, "drafting": "off"})
        sampled = await chat.finished(chat.regenerate())
        counts = tpu.take_counts()
        assert counts["compile"] == 0
        # The five uploads are the reply's own: its settings, draws and seen tokens, and its first token and position.
        assert (counts["launch"], counts["upload"], counts["fetch_bytes"]) == (50, 5, 172 * 50)
        assert counts["donate_bytes"] == 50 * loaded.plan.cache_bytes_per_rank[0]
        assert len(sampled.logprobs[0].top) == 20
        assert chat.engine.compiles == warm_up
        on_cpu = Loop(tiny.model("qwen3"), backends.cpu(), "never").reply(sampled.prompt_token_ids, 50, **sampling)
        assert sampled.token_ids == on_cpu.token_ids

        stats = await chat.client.ask(MeasureTensor("model.norm.weight"), TensorStats)
        assert (stats.count, stats.mean) == (48, 1)
        assert len(sampled.prompt_token_ids) < 256 < len(sampled.prompt_token_ids) + 49
        for index in (0, 49):  # The lens compiles once for a reply, even if its tokens lie across a power of two.
            tpu.take_counts()
            layers = await layers_at(chat, chat.conversation.branch[-1], index)
            assert layers[-1].chosen_logprob == pytest.approx(sampled.logprobs[index].logprob, abs=1e-3)
        assert tpu.take_counts()["compile"] == 0
        assert [one.kind for one in chat.engine.compiles[len(warm_up) :]] == ["lens"]

        await views.assert_views_are_transformers(chat, tiny.model("qwen3"), tiny.ids(3))
        tpu.take_counts()
        await chat.client.ask(views.whole(tiny.ids(38)), list[WindowScore])
        counts = tpu.take_counts()  # A window is one program, and two logprobs and an id come back for each token.
        assert (counts["compile"], counts["launch"], counts["fetch_bytes"]) == (0, 1, 16 * 38)
        assert not any(one.unexpected for one in chat.engine.compiles)
        again = await chat.finished(chat.regenerate())
        assert (again.token_ids, again.cached_tokens) == (sampled.token_ids, len(again.prompt_token_ids) - 1)
        assert tpu.take_counts()["compile"] == 0

        [reading] = chat.engine.ranks
        assert (reading.used_bytes, reading.total_bytes, reading.duty_cycle) == (3 * chips.GIB, 95 * chips.GIB, None)


def test_a_second_start_loads_its_programs_and_a_corrupt_cache_costs_only_a_notice(tpu, saved, home, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    # Seeds 1 and 2 order Gemma's layer types differently. Unless the engine overrides them, it misses the cache.
    seeds = iter("122")

    def start():
        monkeypatch.setenv("PYTHONHASHSEED", next(seeds))
        reply = tpuchat_json("ask", tiny.words(40), "-m", saved("gemma3"), "--max-new-tokens", 6, "--context", 512)
        counts = tpu.take_counts()
        assert counts["donate"] >= 6  # A program from the cache must still update the KV cache in place.
        return reply, counts["compile"]

    (first, cold), (second, warm) = start(), start()
    assert (first["device"], first["dtype"]) == ("tpu", "bfloat16")
    print(f"programs compiled: {cold} cold, {warm} warm")
    assert warm <= cold / 5
    assert [one["cached"] for one in first["compiles"]] == [False] * 3
    assert [one["cached"] for one in second["compiles"]] == [True] * 3
    for file in (home / "cache").rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:40])
    third, _ = start()
    assert first["token_ids"] == second["token_ids"] == third["token_ids"]
    assert not any(one["cached"] for one in third["compiles"])
    assert any("compile cache" in notice for notice in third["notices"])


async def test_with_the_fast_path_off_a_chat_takes_plain_programs_and_gives_the_same_tokens(tpu, saved):
    async with chatting(model=saved("qwen3_moe"), fast_path="off", **ON_TPU | {"context": 64}) as chat:
        assert_greedy(await chat.say(tiny.words(35)), saved("qwen3_moe"))
        assert await cost_of_a_token(chat, tpu) == [2, 0, 0]
        assert not any(one.unexpected for one in chat.engine.compiles)
        assert not await chat.client.ask(CheckCacheInPlace(), bool)
        await chat.change({"fast_path": "on"})  # The plain programs in the compile caches must not come back.
        await chat.finished(chat.regenerate())  # The new engine reads the prompt.
        assert await cost_of_a_token(chat, tpu) == [1, 0, 1]
        assert await chat.client.ask(CheckCacheInPlace(), bool)


@pytest.mark.extended
def test_with_compile_never_the_start_up_check_is_no_unexpected_compile(tpu, saved):
    flags = ["--compile", "never", "--max-new-tokens", 2, "--context", 64]
    reply = tpuchat_json("ask", tiny.words(5), "-m", saved("llama"), *flags)
    [check] = [one for one in reply["compiles"] if one["shape"] == "self-check"]
    assert not check["unexpected"]


async def test_messages_during_the_warm_up_are_exact_and_then_drafts_and_rings_compile_nothing(tpu, tmp_path):
    repetitive = {"initializer_range": 0.02, "tie_word_embeddings": True}
    folder = tiny.save(tmp_path / "model", "mistral", sliding_window=8, **repetitive)
    async with chatting(
        model=folder, **ON_TPU | {"compile": "auto", "context": 1200, "max_new_tokens": 40, "logprobs": 1}
    ) as chat:
        await chat.until(lambda: chat.engine.compiling and chat.engine.compiling.background)
        assert_greedy(await chat.say(tiny.words(1040)), folder)
        await chat.until(lambda: chat.engine.warm_up.done == chat.engine.warm_up.total)
        tpu.take_counts()
        drafted = await chat.finished(chat.regenerate())
        counts = tpu.take_counts()
        assert_greedy(drafted, folder)
        assert (counts["compile"], drafted.cached_tokens) == (0, len(drafted.prompt_token_ids) - 1)
        assert counts["launch"] <= 20
        *before, last = drafted.prompt_token_ids + drafted.token_ids
        expected = float(tiny.logprobs(tiny.reference(folder)[0], before)[last])
        assert drafted.logprobs[-1].logprob == pytest.approx(expected, abs=1e-4)
        assert (chat.observer.notices[1:], [one for one in chat.engine.compiles if one.unexpected]) == ([], [])


def test_a_long_default_context_is_neither_uploaded_nor_compiled_for_before_the_first_reply(tpu, saved):
    reply = tpuchat_json("ask", tiny.words(40), "-m", saved("llama"), "--max-new-tokens", 6, "--dtype", "float32")
    assert reply["token_ids"] == tiny.greedy(tiny.model("llama"), reply["prompt_token_ids"], 6)
    assert [one["shape"] for one in reply["compiles"][1:]] == ["32 × 4096", "1 × 4096"]
    counts, cache_bytes = tpu.take_counts(), 2 * 2 * 2 * 16384 * 16 * 4
    assert counts["donate_bytes"] >= 6 * cache_bytes > 24 * counts["upload_bytes"]


@pytest.mark.extended
def test_bench_times_both_sides_and_the_hosts_share_of_a_token(tpu, saved):
    sizes = ["--context", 64, "--prompt-tokens", 8, "--new-tokens", 8, "--rounds", 1]
    result = tpuchat_json("bench", saved("gpt2"), *sizes)
    assert result["transformers"]["decode_tokens_per_s"] > 0
    assert 0 < result["host_ms_per_token"] <= 1.1 * 1000 / result["tpuchat"]["decode_tokens_per_s"]
    assert (result["compiles"], result["compiles_cached"]) == (4, 0)


LOSE_THE_DONATED_CACHE = """
import os, torch
from tests.support import tiny
from tests.support.loop import Loop
from tpuchat.engine.backends.tpu.backend import TpuBackend
from tpuchat.engine.backends.tpu.program import TracedProgram

TracedProgram.__call__ = lambda self: tuple(self._execute(self._executable, self._arguments)[len(self._updated) :])
torch.set_grad_enabled(False)
backend = TpuBackend()
backend.claim()
loop = Loop(tiny.model("lfm2").to("tpu"), backend, context=64)
print(loop.notices, loop.reply(tiny.ids(40), 8).token_ids, sep="\\n", flush=True)
os._exit(0)
"""


def test_a_fast_step_that_uses_up_the_cache_and_fails_gives_way_to_the_plain_path(tpu):
    done = subprocess.run([sys.executable, "-c", LOSE_THE_DONATED_CACHE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    [notice], tokens = map(ast.literal_eval, done.stdout.splitlines()[-2:])
    assert notice.startswith("The fast path is off, because")
    assert tokens == tiny.greedy(tiny.model("lfm2"), tiny.ids(40), 8)


@pytest.mark.extended
def test_a_group_whose_ranks_compile_different_programs_says_so_and_takes_the_plain_path(tpu, tmp_path):
    folder = tiny.save(tmp_path / "uneven", "llama", num_hidden_layers=1, intermediate_size=95, vocab_size=251)
    wide = tiny.save(tmp_path / "wide", "phi3", vocab_size=2999)  # Enough rows for both stages of the top-k.
    uneven, split = play_models(tmp_path, "tpu", "auto", [(folder, {}), (wide, {})], ranks=2)
    [notice] = uneven["notices"]
    assert "The fast path is off, because the ranks compiled different" in notice
    assert_tokens_are_transformers(uneven["turns"], tiny.reference(folder)[0])
    # Phi3's plan has each rank take its own slice of an input, which must not make their programs differ.
    assert (split["notices"], split["unexpected"], uneven["unexpected"]) == ([], [], [])
    assert_tokens_are_transformers(split["turns"], tiny.reference(wide)[0])


def test_a_busy_chip_names_its_holder_and_nothing_moves_to_the_cpu(tpu, saved):
    refusal = {"TPU_SIM_REFUSE": f"The TPU is already in use by process with pid {os.getpid()}."}
    failed = tpuchat("ask", "w9", "-m", saved("llama"), status=1, env=refusal)
    assert f"The TPU is busy: it is held by {chips.describe_process(os.getpid())}" in failed.stderr
    assert failed.stdout == ""


async def cost_of_a_token(chat, tpu):
    """The launches, uploads and donations on rank 0, sampling included."""
    counts = []
    await chat.change({"drafting": "off"})
    for length in (2, 4):
        tpu.take_counts()
        await chat.change({"max_new_tokens": length})
        await chat.finished(chat.regenerate())
        counts.append(tpu.take_counts(rank=0))
    return [(counts[1][event] - counts[0][event]) / 2 for event in ("launch", "upload", "donate")]


@pytest.mark.extended
async def test_tied_experts_with_an_adapter_on_two_chips_take_one_launch_a_token(tpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "local")  # As on Kaggle.
    base = tiny.save(tmp_path / "base", "qwen3_moe", tie_word_embeddings=True)
    adapter, reference = tiny.save_adapter(tmp_path / "lora", base)
    async with chatting(model=adapter, tp=2, **ON_TPU | {"context": 32}) as chat:
        reply = await chat.say(tiny.words(9))
        assert reply.token_ids == tiny.greedy(reference, reply.prompt_token_ids, 12)
        assert "2 TPU chips visible" in chat.observer.notices[0]
        seen = [tpu.libtpu_environment(rank) for rank in (0, 1)]
        assert [one["TPU_VISIBLE_CHIPS"] for one in seen] == ["2", "3"]
        assert seen[0]["TPU_PROCESS_ADDRESSES"].count("localhost:") == 2
        stats = await chat.client.ask(MeasureTensor("lm_head.weight"), TensorStats)
        assert stats.mean == pytest.approx(float(reference.lm_head.weight.mean()), abs=1e-6)
        layers = await chat.client.ask(Lens(reply.prompt_token_ids, reply.token_ids[0]), list[LayerGuess])
        assert layers[-1].top[0].id == reply.token_ids[0]
        await views.assert_views_are_transformers(chat, reference.get_base_model(), tiny.ids(2))
        assert not any(notice.startswith("Scoring") for notice in chat.observer.notices)
        assert await cost_of_a_token(chat, tpu) == [1, 0, 1]
        assert not any(one.unexpected for one in chat.engine.compiles)


async def test_an_adapter_a_watermark_and_beams_on_one_chip(tpu, saved, tmp_path):
    adapter, reference = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    async with chatting(model=saved("llama"), adapter=adapter, **ON_TPU | {"context": 32}) as chat:
        assert (await chat.ready()).loop == "static"
        tpu.take_counts()
        reply = await chat.say(tiny.words(9))
        prompt = reply.prompt_token_ids
        assert reply.token_ids == tiny.greedy(reference, prompt, 12)
        await chat.change({"watermark": "green"})
        marked = await chat.finished(chat.regenerate())
        assert marked.token_ids == tiny.greedy(reference, prompt, 12, watermarking_config=WatermarkingConfig())
        assert tpu.take_counts()["compile"] == 0
        await chat.change({"watermark": "off", "beams": 2, "max_new_tokens": 2})
        searched = await chat.finished(chat.regenerate())
        assert searched.token_ids == tiny.greedy(reference, prompt, 2, num_beams=2)
        assert "on a TPU it compiles" in searched.notices[0]


def test_the_doctor_counts_the_chips_without_starting_the_runtime(tpu, hub):
    env = {"TPU_SIM_REFUSE": "A claim would fail.", "TPU_VISIBLE_DEVICES": "1,2,3"}
    report = tpuchat_json("doctor", env=env, status=0 if HAS_LIBTPU else 1)
    errors = [one["message"] for one in report["findings"] if one["level"] == "error"]
    missing = ["tpuchat needs libtpu==0.0.55", "torch_tpu needs libtpu>=0.0.50"]
    assert errors == ([] if HAS_LIBTPU else [f"{need}, and it is not installed." for need in missing])
    assert (report["device"], report["chips"]) == ("tpu", 3)
    assert tpu.take_counts() == {}


async def test_two_kv_heads_and_a_vocabulary_that_does_not_divide_on_four_chips(tpu, saved):
    async with chatting(model=saved("glm4"), tp=4, **ON_TPU | {"context": 256, "max_new_tokens": 4}) as chat:
        loaded = await chat.ready()
        assert loaded.plan.rules["model.layers.*.self_attn.k_proj"].shard_shape == [16, 48]
        tpu.take_counts()
        for length in (3, 6):
            assert_greedy(await chat.say(tiny.words(length)), saved("glm4"))
        assert_greedy(await chat.finished(chat.regenerate()), saved("glm4"))
        assert tpu.take_counts()["compile"] == 0
        assert await cost_of_a_token(chat, tpu) == [1, 0, 1]
        await chat.assert_stops_and_cancels_are_exact(saved("glm4"))
        stats = await chat.client.ask(MeasureTensor("lm_head.weight"), TensorStats)
        assert stats.count == 250 * 48  # Without the padding.
        assert {one.rank for one in chat.engine.compiles} == {0, 1, 2, 3}
