"""`tpuchat.connect()`, as a script or a notebook uses it."""

import asyncio
import dataclasses
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tpuchat
from tests.support import scripted_model, tiny
from tests.support.driving import finish_reasons, flags_for, refusal, saved_replies, tpuchat_json, wait_for
from tpuchat.client import process


def test_a_reply_has_the_fields_of_ask_json_and_is_not_saved(warm):
    printed = tpuchat_json("ask", "w9", "--keep", "--no-save", "--max-new-tokens=4", "--logprobs=1", *flags_for(warm))
    with tpuchat.connect(max_new_tokens=9) as model:
        reply = model.ask("w9", max_new_tokens=4, logprobs=1)
    assert {field.name for field in dataclasses.fields(reply)} == {*printed, "beams"}
    assert (str(reply), reply.token_ids, reply.model) == (printed["text"], printed["token_ids"], warm["model"])
    assert (saved_replies(), printed["chat_id"]) == ([], None)
    assert process.running_pid()  # It was running before, so it still is.


def test_it_streams_and_scores_inside_a_running_loop_without_torch(warm):
    script = """
        import asyncio, sys, tpuchat
        async def cell():
            with tpuchat.connect(sys.argv[1]) as model:
                *pieces, last = model.stream([{"role": "user", "content": "w9"}], max_new_tokens=5)
                assert len(pieces) == 5 and "".join(piece.text for piece in pieces) == last.reply.text
                print(model.score("w9 w10 w11").loss)
        asyncio.run(cell())
        assert not {"torch", "transformers", "textual"} & sys.modules.keys()
    """
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(script), warm["model"]], capture_output=True, text=True
    )
    assert done.stderr == ""
    ids = torch.tensor([[9, 10, 11]])
    assert float(done.stdout) == pytest.approx(tiny.reference(warm["model"])[0](ids, labels=ids).loss.item(), abs=1e-4)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_interrupt_or_a_break_cancels_the_reply(warm, monkeypatch, in_a_loop):
    reasons = finish_reasons(monkeypatch)

    def is_busy():
        return tpuchat_json("engine", "status")["busy"]

    def interrupt():
        wait_for(is_busy)
        os.kill(os.getpid(), signal.SIGINT)

    async def cell():
        model.ask("w9")

    with tpuchat.connect() as model:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(cell()) if in_a_loop else model.ask("w9")
        for _ in model.stream("w9"):
            break
        tiny.assert_greedy(model.ask("w10", max_new_tokens=3), warm["model"])
    assert reasons == ["cancelled", "cancelled", "length"]


def test_threads_take_turns(warm):
    with tpuchat.connect(max_new_tokens=3) as model, ThreadPoolExecutor(4) as pool:
        for reply in pool.map(model.ask, [tiny.words(3, seed) for seed in range(8)]):
            tiny.assert_greedy(reply, warm["model"])


def test_bad_input_is_refused_and_the_model_goes_on(warm):
    with tpuchat.connect() as model:
        assert "temperature" in refusal(model.ask, "w9", temprature=0)
        assert "tpuchat.connect()" in refusal(model.stream, "w9", context=64)
        assert "empty" in refusal(model.ask, " ")
        assert "no role" in refusal(model.ask, [{"content": "w9"}])
        assert "not an object" in refusal(model.ask, ["w9", "w10"])
        assert "assistant" in refusal(model.score, [{"role": "user", "content": "w9 w10"}])
        assert "model_json_schema" in refusal(model.ask, "w9", json_schema=dict)
        assert "window" in refusal(model.score, "w9 w10", window=0)
        with pytest.raises(tpuchat.BadInput, match="context holds"):
            list(model.stream(tiny.words(17000)))
        assert len(model.ask("w9", max_new_tokens=1).token_ids) == 1
    assert "closed" in refusal(model.ask, "w9")
    assert "closed" in refusal(model.score, "w9 w10")


def test_with_no_model_and_no_engine_nothing_is_started():
    threads = threading.active_count()
    assert "No engine is running" in refusal(tpuchat.connect)
    assert (process.running_pid(), threading.active_count()) == (None, threads)


@pytest.mark.slow
def test_an_engine_that_it_started_ends_with_it(tmp_path):
    scripted_model.save(tmp_path / "model")
    with tpuchat.connect(tmp_path / "model", device="cpu", compile="never", json_schema={"const": 7}) as model:
        assert model.ask("Hi").text.strip() == "7"
        assert model.ask("Hi", json_schema={"const": 8}).text.strip() == "8"
        assert "tool_call" in model.ask("Hi", json_schema=None).text
    assert process.running_pid() is None
