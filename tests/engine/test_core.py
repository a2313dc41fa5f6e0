"""The life of a reply in `step()`: what is launched when, and how each kind of ending leaves the cache."""

import threading

import pytest

from tests.support import backends, tiny
from tests.support.loop import Loop
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.protocol.messages import Snapshot, Token
from tpuchat.protocol.records import Reply

pytestmark = pytest.mark.usefixtures("fresh_compiler")
PROMPT = tiny.ids(9)
# What release 0.1 (commit 703007a) replied to PROMPT with the tiny Llama.
RELEASED_REPLIES = [
    ({"temperature": 1.0, "seed": 0}, [208, 20, 229, 155, 70, 195, 204, 59, 192, 23, 116, 192]),
    (
        {"temperature": 3.0, "top_k": 20, "top_p": 0.9, "seed": 1099511627776},
        [117, 134, 122, 197, 143, 26, 198, 38, 208, 158, 127, 22],
    ),
    (
        {"temperature": 1.5, "min_p": 0.05, "repetition_penalty": 1.4, "seed": 7},
        [113, 41, 66, 42, 56, 169, 196, 186, 13, 45, 22, 37],
    ),
]
on_host_or_device = pytest.mark.parametrize("backend", [backends.cpu, backends.Padded], ids=["host", "device"])
with_and_without_recurrent_state = pytest.mark.parametrize("kind", ["llama", "lfm2"])


def loop_for(kind, backend=backends.Padded, **options):
    return Loop(tiny.model(kind), backend(), "never" if backend is backends.cpu else "always", **options)


@pytest.fixture
def timeline(monkeypatch):
    """A list that gets "launch" for each step, and "read" each time that the host waits for the device."""
    events = []

    def run(*arguments, run=ModelRunner._run):
        events.append("launch")
        return run(*arguments)

    monkeypatch.setattr(ModelRunner, "_run", run)
    monkeypatch.setattr(backends.Padded, "start_fetch", lambda _, tensor: lambda: events.append("read") or tensor)
    return events


def test_each_step_is_launched_before_the_last_is_read_and_none_past_the_limit(timeline):
    loop = loop_for("llama")
    timeline.clear()
    loop.reply([9], 4)
    assert timeline == ["launch", "launch", "read", "launch", "read", "launch", "read", "read"]


@on_host_or_device
def test_a_seed_gives_the_reply_that_it_gave_in_the_first_release(backend):
    loop = loop_for("llama", backend)
    assert [(sampling, loop.reply(PROMPT, 12, **sampling).token_ids) for sampling, _ in RELEASED_REPLIES] == (
        RELEASED_REPLIES
    )


@on_host_or_device
@with_and_without_recurrent_state
@pytest.mark.parametrize("reason", ["eos", "stop", "length", "cancelled"])
def test_however_a_reply_ends_the_next_turn_reuses_all_of_it_but_the_last_token(backend, kind, reason):
    loop, model = loop_for(kind, backend), tiny.model(kind)
    whole = tiny.greedy(model, PROMPT, 20)
    last = next(index for index in range(4, 20) if whole[index] >= 100 and whole[index] not in whole[:index])
    ending = {
        "eos": {"count": 20, "eos_ids": [whole[last]]},
        "stop": {"count": 20, "stop": (f"w{whole[last]}",)},
        "length": {"count": last + 1},
        "cancelled": {"count": 20, "cancel_at_step": 12},
    }
    reply = loop.reply(PROMPT, **ending[reason])
    length = len(reply.token_ids) if reason == "cancelled" else last + 1
    assert (reply.finish_reason, reply.token_ids) == (reason, whole[:length])
    assert 0 < length < 20

    # The next prompt lacks the reply's last token, which a step that was launched ahead has already been fed.
    following = PROMPT + reply.token_ids[:-1] + tiny.ids(5, seed=1)
    second = loop.reply(following, 5)
    assert (second.cached_tokens, second.token_ids) == (len(following) - 5, tiny.greedy(model, following, 5))


@with_and_without_recurrent_state
def test_no_step_or_padding_runs_past_the_end_of_the_context(kind):
    model = tiny.model(kind, max_position_embeddings=70)
    loop = Loop(tiny.model(kind, max_position_embeddings=70), backends.Padded(), context=70)
    for length in (60, 66, 69):
        reply = loop.reply(tiny.ids(length), None)  # On a CPU, a write past the cache raises.
        assert (reply.finish_reason, reply.token_ids) == ("context", tiny.greedy(model, tiny.ids(length), 70 - length))


def test_cancelling_during_a_long_prompt_stops_reading_it_and_keeps_what_was_read():
    loop, prompt = loop_for("llama", context=2048), tiny.ids(1500)
    reply = loop.reply(prompt, 5, cancel_at_step=1)
    assert (reply.finish_reason, reply.token_ids) == ("cancelled", [])
    again = loop.reply(prompt, 5)
    assert (again.cached_tokens, again.token_ids) == (512, tiny.greedy(tiny.model("llama"), prompt, 5))


@pytest.mark.parametrize("decoder", ["static", "generate", "beams"])
def test_every_decoder_gives_the_same_records_and_can_be_cancelled(decoder):
    loop, threads = loop_for("llama", backends.cpu), threading.active_count()
    if decoder == "generate":
        loop.warmup.runner = None
    beams = 2 if decoder == "beams" else 1
    reply = loop.reply(PROMPT, 6, beams=beams)
    assert reply.token_ids == tiny.greedy(tiny.model("llama"), PROMPT, 6, num_beams=beams)
    first, *tokens, last = loop.records
    assert (type(first), type(last), first.reply.token_ids, reply.finish_reason) == (Snapshot, Snapshot, [], "length")
    assert [type(token) for token in tokens] == [Token] * (0 if decoder == "beams" else 6)
    streamed = Reply()
    for token in tokens:
        token.add_to(streamed)
    assert streamed.text == ("" if decoder == "beams" else reply.text)

    cancelled = loop.reply(PROMPT, 200, beams=beams, cancel_at_step=3)
    assert cancelled.finish_reason == "cancelled"
    assert 0 < len(cancelled.token_ids) <= 4
    assert threading.active_count() == threads
