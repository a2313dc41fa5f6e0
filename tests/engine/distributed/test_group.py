"""Real torchrun groups on gloo."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.engine.sharding.test_planner import GUIDE
from tests.support import tiny, views
from tests.support.driving import (
    ROOT,
    SMOL,
    chatting,
    has_ended,
    plant,
    play_models,
    saved_replies,
    tpuchat,
    tpuchat_json,
    wait_for,
)
from tests.support.loading import prepare
from tests.support.loop import assert_tokens_are_transformers
from tpuchat.client import process
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Phase
from tpuchat.protocol.queries import LayerGuess, Lens, MeasureTensor, TensorStats

slow = pytest.mark.slow
MIXED = {
    "self_attn.q_proj": "rowwise_split_input",
    "self_attn.k_proj": "replicate",
    "self_attn.v_proj": "colwise_gather_output",
    "self_attn.o_proj": "colwise_gather_output",
}


@slow
@pytest.mark.parametrize(
    ("ranks", "kinds"),
    [
        (2, [("glm4", {}), ("qwen3", {}), ("phi3", {}), ("gemma3", {}), ("qwen3_5", {}), ("glm4", GUIDE)]),
        (3, [("dividing", {}), ("qwen3_moe", {}), ("phi3", {}), ("llama", MIXED)]),
        pytest.param(4, [("qwen3", {}), ("qwen3_moe", {}), ("glm4", GUIDE)], marks=pytest.mark.extended),
    ],
    ids=["2", "3", "4"],
)
def test_a_group_gives_one_ranks_tokens_and_holds_the_predicted_bytes(saved, tmp_path, ranks, kinds):
    cases = [(saved(kind), rules) for kind, rules in kinds]
    for (folder, _), result in zip(cases, play_models(tmp_path, "cpu", "never", cases, ranks), strict=True):
        assert (folder, result["notices"], result["real"]) == (folder, [], result["predicted"])
        assert_tokens_are_transformers(result["turns"], tiny.reference(folder)[0])


@slow
@pytest.mark.extended
def test_a_real_model_whose_heads_do_not_divide_by_two():
    flags = ["--device=cpu", "--compile=never", "--tp=2", "--max-new-tokens=8"]
    reply = tpuchat_json("ask", "Name a fruit.", "-m", SMOL, *flags)
    assert reply["tp_size"] == 2
    assert reply["token_ids"] == tiny.greedy(tiny.reference(SMOL)[0], reply["prompt_token_ids"], 8)


@slow
async def test_a_compiled_group_from_its_start_to_the_death_of_torchrun(saved):
    model = tiny.reference(folder := saved("qwen3"))[0]
    async with chatting(model=folder, tp=2, compile="always", max_new_tokens=12, logprobs=3) as chat:
        await chat.ready()
        for length in (33, 40):
            tiny.assert_greedy(await chat.say(tiny.words(length)), folder)
        await chat.change({"temperature": 3})
        sampled = await chat.finished(chat.regenerate())
        # Had any rank gone on from another token, this logprob would not be the model's.
        ids = sampled.prompt_token_ids + sampled.token_ids
        expected = tiny.logprobs(model, ids[:-1])[ids[-1]]
        assert sampled.logprobs[-1].logprob == pytest.approx(float(expected), abs=1e-3)
        layers = await chat.client.ask(Lens(ids[:-1], ids[-1]), list[LayerGuess])
        assert layers[-1].chosen_logprob == pytest.approx(float(expected), abs=1e-3)
        await views.assert_views_are_transformers(chat, tiny.model("qwen3"), ids)
        await chat.assert_stops_and_cancels_are_exact(folder)
        assert not any(one.unexpected for one in chat.engine.compiles)
        for name in ("model.layers.1.mlp.down_proj.weight", "model.embed_tokens.weight", "model.norm.weight"):
            stats, weight = await chat.client.ask(MeasureTensor(name), TensorStats), model.get_parameter(name).detach()
            assert stats.count == sum(stats.histogram) == weight.numel()
            assert (stats.min, stats.deviation) == pytest.approx((float(weight.min()), float(weight.std(correction=0))))

        members = process.family()
        sockets = [one for member in members for one in member.net_connections("inet") if one.status == "LISTEN"]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        await chat.until(lambda: [one.state for one in chat.engine.ranks] == ["idle", "idle"])
        follower = psutil.Process(chat.engine.ranks[1].pid)
        wait_for(lambda: follower.status() == psutil.STATUS_SLEEPING)  # It blocks, and does not spin.

        members[1].kill()
        await chat.until(lambda: chat.engine.problem)
        wait_for(lambda: all(has_ended(member.pid) for member in members[1:]))
        assert len(chat.conversation.branch) == 6


@slow
async def test_the_chat_survives_a_frozen_rank_a_killed_one_and_a_plan_that_fails_to_load(saved, tmp_path, monkeypatch):
    async with chatting(model=saved("llama"), tp=2, max_new_tokens=4) as chat:
        await chat.say("w9")
        await chat.until(lambda: len(chat.engine.ranks) == 2)
        members, follower = process.family()[1:], chat.engine.ranks[1].pid
        os.kill(follower, signal.SIGSTOP)
        await chat.until(lambda: chat.engine.trouble)
        assert chat.engine.trouble.startswith("Rank 1 is frozen")
        os.kill(follower, signal.SIGKILL)
        await chat.until(lambda: chat.engine.problem)
        assert "Rank 1" in chat.engine.problem.cause
        assert "SIGKILL" in chat.engine.problem.cause
        wait_for(lambda: all(has_ended(member.pid) for member in members))

        await chat.change({"tp": 1})
        plant(monkeypatch, "load")
        with pytest.raises(Failure, match="Rank 1 failed with ArithmeticError: its disk is on fire"):
            await chat.change({"tp": 2})
        reply = await chat.say("w10")
        assert (reply.setup.tp_size, len(chat.conversation.branch)) == (1, 4)
        tiny.assert_greedy(reply, saved("llama"))


@slow
def test_ranks_that_drift_apart_end_the_engine_with_that_as_the_cause(saved, monkeypatch):
    plant(monkeypatch, "drift")
    flags = ["--device", "cpu", "--compile", "never", "--tp", 2, "--max-new-tokens", 50]
    failed = tpuchat("ask", "w9", "-m", saved("llama"), *flags, status=1)
    assert "ranks 0 and 1 sampled different tokens" in failed.stderr
    assert len(failed.stdout.split()) <= 3


@slow
async def test_a_message_typed_while_a_group_downloads_is_answered_and_saved_after_a_hangup(saved, hub):
    hub.add("team/model", saved("llama"))
    hub.stall_after = 100_000
    async with chatting(keep=True, model="team/model", tp=2, max_new_tokens=6, keep_warm_minutes=0) as chat:
        await chat.until(lambda: chat.engine.progress.phase is Phase.DOWNLOADING)
        chat.send("w9")
    status = tpuchat_json("engine", "status")
    assert [status[name] for name in ("running", "ready", "busy", "clients")] == [True, False, True, 0]
    hub.resume.set()
    wait_for(lambda: process.running_pid() is None)
    [reply] = saved_replies()
    assert reply.setup.tp_size == 2
    tiny.assert_greedy(reply, saved("llama"))


@slow
async def test_ranks_that_are_still_starting_are_listed_and_end_with_torchrun(saved, home, monkeypatch):
    plant(monkeypatch, "linger")
    async with chatting(model=saved("llama"), tp=2) as chat:
        await chat.until(lambda: chat.engine.activity == "Starting 2 ranks")
        wait_for((home / "lingering").exists)
        pids = wait_for(lambda: len(listed := tpuchat_json("engine", "status")["pids"]) == 2 and listed)
        psutil.Process(pids[0]).parent().kill()
        await chat.until(lambda: chat.engine.problem)
        assert all(map(has_ended, pids))
        assert tpuchat_json("engine", "status")["running"] is False


@slow
def test_the_exported_snippet_runs_as_it_is_and_brings_our_style(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama", num_key_value_heads=1)
    snippet = prepare(folder, tp=2).plan.snippet
    assert "local_kv_groups" in snippet
    assert "import tpuchat" not in snippet
    use = "import torch\nprint('said', model.generate(torch.tensor([[9, 10]]), max_new_tokens=5)[0, 2:].tolist())"
    (tmp_path / "load.py").write_text(f"{snippet}\n{use}")
    command = [sys.executable, "-m", "tests.support.under_torchrun", "cpu", "2", tmp_path / "load.py"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert printed.count(str(tiny.greedy(tiny.reference(folder)[0], [9, 10], 5))) == 2
