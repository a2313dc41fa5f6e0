"""A real engine, and clients, disks, configs and ranks that fail."""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.driving import (
    PATIENCE,
    TPUCHAT,
    chatting,
    flags_for,
    has_ended,
    plant,
    saved_replies,
    tpuchat,
    tpuchat_json,
    wait_for,
)
from tpuchat.client import process
from tpuchat.engine.server import health

slow = pytest.mark.slow
ON_CPU = ("--device=cpu", "--compile=never")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="This system has no /dev/full")
@pytest.mark.parametrize(("stream", "flags"), [("stdout", []), ("stdout", ["--json"]), ("stderr", [])])
def test_ask_fails_when_its_output_cannot_be_written(warm, stream, flags):
    command = [*TPUCHAT, "ask", "w9", "--keep", "--max-new-tokens=4", *flags_for(warm), *flags]
    with Path("/dev/full").open("w") as full:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: full}
        done = subprocess.run(command, **streams, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert stream == "stderr" or "No space left on device" in done.stderr


@slow
def test_odd_values_in_a_generation_config_load_or_are_named(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama")
    config = {"do_sample": True, "top_k": 40.0, "repetition_penalty": 0}
    Path(folder, "generation_config.json").write_text(json.dumps(config))
    reply = tpuchat_json("ask", "w9", "-m", folder, *ON_CPU, "--max-new-tokens=2")
    assert (reply["sampling"]["top_k"], reply["sampling"]["repetition_penalty"]) == (40, 1)
    assert any("repetition_penalty = 0" in notice for notice in reply["notices"])


@slow
def test_a_reply_is_saved_whole_while_its_client_is_stopped(saved):
    command = [*TPUCHAT, "ask", "w9", "-m", saved("llama"), *ON_CPU, "--keep", "--max-new-tokens=1000"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as asking:
        asking.stdout.read(1)
        asking.send_signal(signal.SIGSTOP)
        wait_for(lambda: not tpuchat_json("engine", "status")["busy"])
        asking.kill()
    assert tpuchat_json("engine", "stop") == {"stopped": True}
    [reply] = saved_replies()
    tiny.assert_greedy(reply, saved("llama"))


@slow
def test_an_engine_that_can_write_no_file_answers_and_is_found_and_stopped(saved):
    command = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", *TPUCHAT, "ask", "w9", "-m", saved("llama"), *ON_CPU]
    flags = ["--keep", "--json", "--max-new-tokens=4"]
    done = subprocess.run([*command, *flags], stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["token_ids"]) == 4
    [rank] = tpuchat_json("engine", "status")["pids"]
    assert tpuchat_json("engine", "stop") == {"stopped": True}
    assert has_ended(rank)


@slow
async def test_a_fault_in_one_request_refuses_it_and_leaves_the_model_loaded(tmp_path, monkeypatch):
    template = "{% if 'w14' in messages[-1].content %}{{ 1 // 0 }}{% endif %}"
    folder = tiny.save(tmp_path / "model", "llama", template + tiny.TEMPLATE)
    plant(monkeypatch, "raise")
    async with chatting(model=folder, max_new_tokens=4) as chat:
        await chat.say("w9")
        pids = tpuchat_json("engine", "status")["pids"]
        await chat.say("w14")
        chat.chats.new()
        await chat.say("w13")
        template_fault, model_fault = (problem.cause for problem in chat.observer.refusals)
        assert ("division" in template_fault, "its disk is on fire" in model_fault) == (True, True)

        await chat.finished(chat.tree.request_reply(chat.conversation.add("assistant", "", None).id))
        assert "no message to reply to" in chat.observer.refusals[-1].cause
        chat.chats.new()
        tiny.assert_greedy(await chat.say("w10"), folder)
        assert tpuchat_json("engine", "status")["pids"] == pids


@slow
async def test_a_prompt_that_kills_the_engine_is_sent_once(saved, home, monkeypatch):
    plant(monkeypatch, "die")
    async with chatting(model=saved("llama"), max_new_tokens=4) as chat:
        chat.send("w13")
        await chat.until(lambda: chat.engine.problem)
        assert "Segmentation fault" in chat.engine.problem.cause
        await chat.controller.restart()
        await chat.ready()
        tiny.assert_greedy(await chat.say("w9"), saved("llama"))
    assert (home / "strikes").read_text() == "x"


@slow
async def test_a_rank_that_hangs_in_prefill_is_reported_and_can_be_restarted(saved, monkeypatch):
    plant(monkeypatch, "hang")
    async with chatting(model=saved("llama"), max_new_tokens=4) as chat:
        chat.send("w13")
        await chat.until(lambda: chat.engine.trouble)
        assert chat.engine.trouble.startswith("Rank 0 is stalled")
        assert "stalled" in tpuchat_json("engine", "status")["problem"]
        await chat.controller.restart()
        chat.chats.new()
        tiny.assert_greedy(await chat.say("w9"), saved("llama"))


@slow
async def test_while_the_gil_is_held_the_engine_looks_alive_and_outlives_a_client_that_leaves(saved, home, monkeypatch):
    plant(monkeypatch, "hold the GIL")
    async with chatting(model=saved("llama"), max_new_tokens=4) as chat:
        await chat.ready()
        message = chat.send("w13")
        await asyncio.to_thread(wait_for, (home / "holding").exists)
        async with chatting(model=saved("llama")) as leaving:
            await leaving.ready()
        readings = []
        chat.observer.engine_changed = lambda event: (readings.append(event), chat.observer.changed.set())
        await chat.until(lambda: len(readings) > health.SILENT_SECONDS + 2)
        status = tpuchat_json("engine", "status")
        assert (status["running"], status["busy"], status["problem"]) == (True, True, None)
        (home / "holding").unlink()
        tiny.assert_greedy(await chat.finished(message), saved("llama"))


@slow
def test_the_ranks_die_with_the_front(saved):
    tpuchat("ask", "w9", "-m", saved("llama"), *ON_CPU, "--keep", "--max-new-tokens=1")
    [rank] = tpuchat_json("engine", "status")["pids"]
    front = process.running_pid()
    assert not any("libtorch" in mapped.path for mapped in process.family()[0].memory_maps())
    os.kill(rank, signal.SIGSTOP)
    os.kill(front, signal.SIGKILL)
    wait_for(lambda: has_ended(rank))
    assert tpuchat_json("engine", "status")["running"] is False


@slow
def test_ctrl_c_twice_ends_a_frozen_engine_even_with_keep(saved):
    ask = ["ask", "w9", "-m", saved("llama"), *ON_CPU, "--keep", "--max-new-tokens=1"]
    tpuchat(*ask)
    [rank] = tpuchat_json("engine", "status")["pids"]
    os.kill(rank, signal.SIGSTOP)
    with subprocess.Popen([*TPUCHAT, *ask], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as asking:
        assert any("Ctrl+C twice" in line for line in asking.stderr)
        wait_for(lambda: asking.send_signal(signal.SIGINT) or asking.poll() is not None)
    wait_for(lambda: has_ended(rank))
