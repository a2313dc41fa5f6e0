"""The Score screen, and what may follow /score."""

import asyncio
import math
from array import array
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.driving import refusal
from tests.support.piloting import using
from tpuchat.errors import Failure
from tpuchat.session.engine_controller import EngineController
from tpuchat.session.scores import Against, Score, ScoredDocument
from tpuchat.session.scoring import Scoring
from tpuchat.tui import score_request


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("held", "my notes.txt", "lr=3.txt"):
        (tmp_path / name).write_text("w9 w10 w11")
    (tmp_path / "run").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("line", "file", "text", "against"),
    [
        ("", None, "", {}),
        ("held", "held", "", {}),
        ("ls -l held", None, "ls -l held", {}),
        ("lr=3.txt", "lr=3.txt", "", {}),
        ("mistyped.jsonl", "mistyped.jsonl", "", {}),
        ("my notes.txt against=a/b", "my notes.txt", "", {"model": "a/b"}),
        ("against='my run' 'my notes.txt' against=tp=2", "my notes.txt", "", {"model": "my run", "tp": "2"}),
        ("held is a word, and so is against=a/b", None, "held is a word, and so is against=a/b", {}),
        ("against=a/b It's  x=1\nwindow=2", None, "It's  x=1\nwindow=2", {"model": "a/b"}),
        ("x=1 y=2", None, "x=1 y=2", {}),
        ("-- run=fast held", None, "run=fast held", {}),
        ("-- held", None, "held", {}),
    ],
)
def test_text_is_never_taken_for_options(folder, line, file, text, against):
    assert score_request.parse(line)[:3] == (file and Path(file), text, against)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("held agianst=x", "The nearest valid one is against."),
        ("windwo=8 held", "The nearest valid one is window."),
        ("held dtype=float32", "write against=dtype=float32"),
        ("held window=8 -m run", "takes no flags such as -m."),
        ("--against=gpt2 held", "takes no flags such as --against."),
        ("run", "write /score FILE run=run"),
        ("window=0 held", "window=0 is not a whole number"),
        ("window=8 stride=9 held", "would skip tokens"),
        ("run= held", "run= has no value"),
        ("limit=1 held limit=2", "given twice"),
    ],
)
def test_a_bad_option_is_refused(folder, line, message):
    assert message in refusal(score_request.parse, line)


async def test_a_text_and_the_chat_are_scored(warm, folder):
    ids = tiny.ids(12)
    model = AutoModelForCausalLM.from_pretrained(warm["model"])
    logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    losses = [-row[id].item() for row, id in zip(logprobs, ids[1:], strict=True)]
    worst = losses.index(max(losses))
    async with using(**warm) as user:
        for line, error in ("/score", "no reply to score"), ("/score gone.txt", "Cannot read gone.txt"):
            await user.enter(line)
            await user.sees(error)
            await user.press("escape")
        await user.enter(f"/score {tiny.words(12)}")
        await user.sees(f"11 {sum(losses) / 11:.4f}", "Token 2 of 12", f"Loss {losses[0]:.2f} nats")
        await user.press("n")
        await user.sees(f"Token {worst + 2} of 12", f"› {losses[worst]:.2f}", f"w{logprobs[worst].argmax()}")
        await user.press("home")
        await user.sees("it is the first token")
        await user.press("escape")

        await user.say("w9")
        settings = user.session.settings
        await user.enter("/score against=thinking=off")
        await user.sees(
            "thinking=default", "thinking=off", "the same at 100.0% of the positions", "top 64", "k Loss or KL"
        )
        reply = user.session.conversation.reply(user.session.conversation.branch[-1])
        assert reply.finish_reason == "length"
        await user.sees(f"thinking=off {len(reply.token_ids)} ")  # The template's end of turn is not counted.
        await user.press("left")
        await user.sees("not the assistant's", "Esc Back")
        assert user.session.settings is settings


async def test_a_million_tokens_in_many_records_can_be_moved_through(warm, folder, monkeypatch):
    def document(line, size):
        zeros, guesses = array("f", [0.5]) * (size - 1), ["guess"] * (size - 1)
        where = f"line {line} of held"
        figures = {"losses": zeros, "guesses": guesses, "guess_logprobs": zeros[:], "kl": zeros[:]}
        tokens = {"ids": range(size), "texts": [" t"] * size, "positions": range(1, size)}
        return ScoredDocument(where, bytes=size, starts_with_bos=False, is_chat=False, **tokens, **figures)

    async def of_model(*_):
        documents = [document(1, 900_000), document(2, 0), *(document(line, 3) for line in range(3, 50_001))]
        documents[0].losses[123_998], documents[40_000].kl[1] = 9.0, 7.0
        other = Score("base", None, 8, 8, documents, [])
        return Score("tuned", None, 8, 8, documents, [], Against(other, 0.5, 0.9))

    monkeypatch.setattr(Scoring, "of_model", of_model)
    async with using(**warm) as user:
        await user.enter("/score held")
        await user.sees("Line 1 · token 2 of 900,000", "loss <1 <3 <6 more unscored")
        for keys, shown in (
            (["n"], f"token 124,000 of 900,000|9.00 nats · {math.exp(-9):.2%}"),
            (["right"], "token 124,001 of"),  # It is the first of the next part.
            (["up"], "token 124,000 of"),
            (["]"], "Line 3 · token 2 of 3"),
            (["left", "left"], "token 900,000 of"),
            (["k", "n"], "Line 40001 · token 3 of 3|KL 7.0000 nats|KL <0.5 <2 <5|Where the two differ most"),
            (["end", "right"], "Line 50000 · token 3 of 3"),
        ):
            await user.press(*keys)
            await user.sees(*shown.split("|"))


async def test_a_run_fills_in_and_can_be_stopped(warm, folder, monkeypatch):
    for step in (10, 20, 30):
        (folder / "run").mkdir(exist_ok=True)
        (folder / "run" / f"checkpoint-{step}").symlink_to(warm["model"])

    async def use(controller, settings):
        """The shared engine's model stands in for the first checkpoint. The second is broken, and the third hangs."""
        controller.settings = settings
        if (used := next(uses)) == "broken":
            raise Failure("Its weights are cut short.", "Copy them again.")
        if used == "hangs":
            await asyncio.Event().wait()

    uses = iter(["the base", "scored", "broken", "hangs", "the base"])
    monkeypatch.setattr(EngineController, "use", use)
    async with using(**warm) as user:
        await user.sees("● Ready")
        settings = user.session.settings
        await user.enter("/score held run=nowhere")
        await user.sees("There are no checkpoints in nowhere.")
        await user.press("escape")
        await user.enter(f"/score held run=run against={warm['model']}")
        await user.sees("checkpoint-20 20 failed", "100.0%", "best: checkpoint-10", "× failed", "Esc Stop")
        await user.press("enter")
        await user.sees("Token 2 of 3", "Esc Back")
        await user.press("escape", "down")
        await user.sees("checkpoint-20 failed. Its weights are cut short.")
        await user.press("escape")
        await user.sees("Stopped", "checkpoint-10", "Esc Back")
        await user.until(lambda: user.session.settings is settings)
        await user.press("escape")
        assert user.app.screen is user.chat
