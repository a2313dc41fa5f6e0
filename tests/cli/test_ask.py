"""`tpuchat ask` and the engine behind it, as a script meets them."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import tiny
from tests.support.driving import SMOL, TPUCHAT, chatting, flags_for, tpuchat, tpuchat_json, wait_for
from tpuchat.client import process
from tpuchat.errors import Failure
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS
from tpuchat.protocol.queries import MeasureTensor, TensorStats

ON_CPU = ("--device", "cpu", "--compile", "never")


@pytest.fixture
def ask(warm):
    return lambda *arguments, **options: tpuchat_json("ask", "--keep", *flags_for(warm), *arguments, **options)


def test_the_json_has_the_promised_fields_and_transformers_numbers(ask, warm):
    reply = ask("w11 w12", "--max-new-tokens", 6, "--logprobs", 3, stdin=b"\xef\xbb\xbfw10\r\n")
    model, tokenizer = tiny.reference(warm["model"])
    prompt = reply["prompt_token_ids"]
    assert tokenizer.decode(prompt) == "<user> w10 w11 w12 <end> <assistant>"
    assert reply["token_ids"] == tiny.greedy(model, prompt, 6)
    assert reply["text"] == tokenizer.decode(reply["token_ids"], skip_special_tokens=True)
    shown = [reply[name] for name in ("finish_reason", "model", "device", "dtype", "tp_size", "reasoning", "compiles")]
    assert shown == ["length", warm["model"], "cpu", "float32", 1, "", []]
    assert reply["timings"].keys() >= {"compile_s", "prefill_s", "first_token_s", "decode_tokens_per_s"}
    assert "Using CPU: --device cpu was given." in reply["notices"]
    expected = model(torch.tensor([prompt + reply["token_ids"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for entry, row in zip(reply["logprobs"], expected.detach(), strict=True):
        assert entry["logprob"] == pytest.approx(float(row[entry["id"]]), abs=1e-4)
        assert [other["id"] for other in entry["top"]] == row.topk(3).indices.tolist()


def test_stdout_holds_only_the_reply_and_a_stop_string_ends_it(ask, warm):
    words = ask("w20", "--max-new-tokens", 8)["text"].split()
    plain = tpuchat("ask", "w20", "--keep", *flags_for(warm), "--stop", f" {words[4]} {words[5][:2]}")
    assert plain.stdout == " ".join(words[:4]) + "\n"


def test_a_seed_repeats_a_reply(ask):
    one, same, other = (ask("w9", "--temperature", 2, "--max-new-tokens", 12, "--seed", seed) for seed in (1, 1, 2))
    assert one["token_ids"] == same["token_ids"] != other["token_ids"]


def test_continue_and_messages_reuse_the_cache(ask, tmp_path):
    (tmp_path / "chat.json").write_text(
        json.dumps([{"role": "system", "content": "w7"}, {"role": "user", "content": "w8"}])
    )
    first = ask("--messages", tmp_path / "chat.json", "--max-new-tokens", 4)
    second = ask("w9", "--continue", "--max-new-tokens", 4)
    assert second["chat_id"] == first["chat_id"]
    assert second["cached_tokens"] == len(first["prompt_token_ids"]) + 3


def test_ctrl_c_exits_with_130_and_keeps_the_reply_so_far(warm):
    command = [*TPUCHAT, "ask", "w9", "--keep", *flags_for(warm)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as asking:
        start = asking.stdout.read(10)
        asking.send_signal(signal.SIGINT)
        printed = start + asking.stdout.read()
    assert asking.returncode == 130
    [chat] = tpuchat_json("history", "list")
    assert tpuchat_json("history", "show", chat["id"])["messages"][1]["content"] == printed.rstrip("\n")


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["hi", "--temperature", "-1"], b"", "temperature cannot be '-1'.\nGive a number from 0 to 100."),
        (["hi", "--temperature", "nan"], b"", "temperature cannot be"),
        (["hi", "--top-p", "0"], b"", "a number above 0, up to 1"),
        (["hi", "--tp", "many"], b"", "auto, or a whole number"),
        (["hi", "--device", "gpu"], b"", "one of auto, tpu, cuda, cpu"),
        (["hi", "--stop", ""], b"", "text that is not empty"),
        (["hi", "--messages", "missing.json"], b"", "Cannot read missing.json"),
        (["hi", "--messages", "~nobody-at-all"], b"", "Cannot read ~nobody-at-all"),
        (["hi", "--continue"], b"", "no saved chat"),
        ([], b" \n", "There is no prompt"),
        ([], b"caf\xe9", "byte 0xe9, which is not UTF-8"),
        ([], b"x" * (MAX_MESSAGE_CHARACTERS + 1), "the limit is 4,000,000"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_refused_before_an_engine_starts(arguments, stdin, message, home):
    assert message in tpuchat("ask", *arguments, stdin=stdin, status=2).stderr
    assert not list(home.rglob("engine.log"))


@pytest.mark.slow
def test_the_life_of_an_engine(tmp_path, saved):
    folder = tiny.save(tmp_path / "model", "llama")
    ask = ["ask", "w9", *ON_CPU, "--max-new-tokens", 20]
    assert tpuchat_json("engine", "status")["running"] is False
    first = tpuchat_json(*ask, "-m", folder, "--keep")
    status = tpuchat_json("engine", "status")
    assert [status[name] for name in ("running", "busy", "model", "device", "tp_size")] == [
        True,
        False,
        folder,
        "cpu",
        1,
    ]
    assert tpuchat_json(*ask, "-m", folder, "--keep")["cached_tokens"] == len(first["prompt_token_ids"]) - 1
    assert tpuchat_json("engine", "status")["pids"] == status["pids"]
    os.kill(status["pids"][0], signal.SIGKILL)  # Its socket file stays behind.
    wait_for(lambda: process.running_pid() is None)

    # Only config.json declares this EOS. With no model named, the last one is used.
    config = json.loads(Path(folder, "config.json").read_text()) | {"eos_token_id": first["token_ids"][5]}
    Path(folder, "config.json").write_text(json.dumps(config))
    second = tpuchat_json(*ask)
    assert (second["model"], second["finish_reason"], second["token_ids"]) == (folder, "eos", first["token_ids"][:6])
    assert process.running_pid() is None


@pytest.mark.slow
def test_a_missing_device_is_an_error_and_never_the_cpu(saved):
    failed = tpuchat("ask", "w9", "-m", saved("llama"), "--device", "tpu", status=2)
    assert "no TPU chip" in failed.stderr
    assert failed.stdout == ""


@pytest.mark.slow
async def test_a_real_model_compiled_gives_transformers_tokens_across_append_regenerate_and_edit():
    """Its bfloat16 weights are computed with in float32, so the float32 model is the reference."""
    async with chatting(model=SMOL, compile="always", max_new_tokens=24) as chat:
        await chat.ready()
        warm_up = list(chat.engine.compiles)
        replies = [
            await chat.say("What is the capital of France?"),
            await chat.say("Repeat: one two three four five six seven"),
        ]
        replies.append(await chat.finished(chat.regenerate()))
        chat.edit(chat.conversation.branch[2], "And of Italy?")
        replies.append(await chat.finished(chat.conversation.branch[-1]))
        assert [one.kind for one in warm_up] == ["decode", "verify"]
        assert chat.engine.compiles == warm_up
        await chat.change({"dtype": "float32", "compile": "never"})
        replies.append(await chat.finished(chat.regenerate()))
    model, tokenizer = tiny.reference(SMOL)
    for reply in replies:
        assert reply.token_ids == tiny.greedy(model, reply.prompt_token_ids, 24)
        assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert replies[0].finish_reason == "eos"
    assert all(reply.cached_tokens >= len(replies[0].prompt_token_ids) for reply in replies[1:4])


@pytest.mark.slow
def test_a_model_with_no_chat_template_completes_text_and_says_so():
    reply = tpuchat_json("ask", "Once upon a", "-m", "distilbert/distilgpt2", *ON_CPU, "--max-new-tokens", 1)
    assert reply["text"] == " time"
    assert any("Completion mode" in notice for notice in reply["notices"])


async def test_stopping_keeps_the_reply_so_far_and_leaks_nothing_into_the_next(warm):
    async with chatting(**warm) as chat:
        message = chat.send("w9")
        await chat.until(lambda: len(chat.conversation.reply(message).token_ids) >= 3)
        chat.replies.cancel()
        stopped = await chat.finished(message)
        assert (stopped.finish_reason, message.content) == ("cancelled", stopped.text)
        await chat.change({"max_new_tokens": 5, "system": "w77"})
        following = await chat.say("w10")
        assert following.prompt_token_ids[:2] == [2, 77]
        tiny.assert_greedy(following, warm["model"])

        continued = await chat.finished(chat.extend())
        assert continued.token_ids[:5] == following.token_ids
        tiny.assert_greedy(continued, warm["model"], count=10)


async def test_a_reply_stopped_before_its_first_token_stays_out_of_the_prompt(warm):
    async with chatting(**warm, max_new_tokens=2) as chat:
        chat.send("w9")
        chat.replies.cancel()
        reply = await chat.say("w10")
        assert tiny.tokenizer().decode(reply.prompt_token_ids) == "<user> w9 <end> <user> w10 <end> <assistant>"


async def test_a_model_that_cannot_load_is_refused_and_the_running_one_stays(warm, tmp_path):
    async with chatting(**warm, max_new_tokens=2) as chat:
        await chat.ready()
        pid = process.running_pid()
        for values, why in [({"model": str(tmp_path)}, "no config.json"), ({"context": 10**6}, "16,384 positions")]:
            with pytest.raises(Failure, match=why):
                await chat.change(values)
        tiny.assert_greedy(await chat.say("w9"), warm["model"])
        assert process.running_pid() == pid


@pytest.mark.slow
def test_bench_times_both_sides_and_leaves_no_engine_or_chat(saved):
    sizes = ["--prompt-tokens", 8, "--new-tokens", 4, "--rounds", 1, "--context", 64]
    result = tpuchat_json("bench", saved("llama"), *ON_CPU, *sizes)
    assert (result["setup"]["device"], result["alternated"]) == ("cpu", True)
    assert min(*result["tpuchat"].values(), *result["transformers"].values(), result["bandwidth_share"]) > 0
    assert (process.running_pid(), tpuchat_json("history", "list")) == (None, [])


async def test_a_refused_edit_leaves_the_rest_of_the_chat_in_view(warm):
    async with chatting(**warm, max_new_tokens=2) as chat:
        await chat.say("w9")
        await chat.say("w10")
        shown = chat.conversation.branch
        chat.edit(shown[0], "w9 " * 17_000)
        await chat.until(lambda: chat.observer.refusals)
        assert chat.conversation.branch == shown


@pytest.mark.slow
async def test_nan_refuses_the_reply_and_leaves_the_engine_to_inspect(tmp_path):
    model = tiny.model("llama")
    model.model.embed_tokens.weight[66] = torch.nan
    model.save_pretrained(tmp_path / "nan")
    tiny.tokenizer().save_pretrained(tmp_path / "nan")
    async with chatting(model=str(tmp_path / "nan")) as chat:
        await chat.say("w66")
        assert "not a number" in chat.observer.refusals[0].cause
        assert (await chat.client.ask(MeasureTensor("model.embed_tokens.weight"), TensorStats)).nans == 48


@pytest.mark.parametrize("flag", ["--model", "--adapter"])
def test_a_mistyped_path_costs_neither_the_warm_engine_nor_the_chat_to_continue(ask, warm, flag, tmp_path):
    first, pids = ask("w9", "--max-new-tokens", 2), tpuchat_json("engine", "status")["pids"]
    for chat in ([], ["--continue"]):
        assert "There is no folder" in tpuchat("ask", "w8", *chat, flag, str(tmp_path / "typo"), status=2).stderr
    following = tpuchat_json("ask", "w7", "--continue", "--keep")
    assert (following["chat_id"], following["model"], following["adapter"]) == (first["chat_id"], first["model"], None)
    shown = tpuchat("history", "show", first["chat_id"]).stdout
    assert shown.count("## User") == 2
    assert tpuchat_json("engine", "status")["pids"] == pids
