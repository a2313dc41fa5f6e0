"""The real front, between scripted clients and a scripted rank 0. The ranks' process is a stand-in that only sleeps."""

import asyncio
import os
import secrets
import signal

import msgspec
import pytest

from tests.support import scripted
from tests.support.driving import has_ended, tpuchat_json
from tests.support.scripted import Peer, records, until
from tpuchat import exits, paths
from tpuchat.catalog import fingerprints
from tpuchat.engine.server import broadcast, front, reloading, scheduler
from tpuchat.protocol import messages as m
from tpuchat.protocol import queries, wire
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem, RankReading, Turn
from tpuchat.store.history import Chat, History, Message

OPTIONS = EngineOptions(model="team/model")
OTHER_OPTIONS = EngineOptions(model="team/other")


class Engine:
    def __init__(self, python):
        self.front, self._python = front.Front(), python
        self.running = asyncio.create_task(self.front.run())

    def launch(self, options=OPTIONS):
        return m.Launch(options, str(self._python), dict(os.environb))

    async def connect(self):
        await until(paths.socket_file().exists)
        with paths.socket_address() as address:
            client = Peer(*await asyncio.open_unix_connection(address), wire.EVENTS)
        client.send(m.Hello(wire.VERSION, 0))
        await client.expect(m.Status)
        return client

    async def status(self, where=lambda _: True):
        async with asyncio.timeout(30):
            while True:
                (client := await self.connect()).hang_up()
                if where(client.heard[-1]):
                    return client.heard[-1]

    async def attach(self, options=OPTIONS, keep_warm_s=600):
        client = await self.connect()
        client.send(m.Attach("attach", self.launch(options), keep_warm_s))
        await client.expect(m.Answer | m.Refused)
        return client

    async def become_rank_zero(self, files=None, replacing=None):
        """Connect as the process that the front has started, and report that the model is loaded."""
        [pid] = (await self.status(lambda status: status.pids and status.pids != [replacing])).pids
        with paths.socket_address(paths.RANKS_SOCKET) as address:
            rank = Peer(*await asyncio.open_unix_connection(address), wire.COMMANDS)
        rank.pid = pid
        rank.send(m.Planned(OPTIONS.model, "cpu", files or {}), scripted.ready(OPTIONS, [pid]))
        await self.status(lambda status: status.ready)
        return rank


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(front, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(reloading, "SETTLE_SECONDS", 0.02)
    (python := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 600\n")
    python.chmod(0o700)
    yield (started := Engine(python))
    started.front.exit(Problem("The test is over."))
    await started.running


def request(text="Hello", **fields):
    """A request for a reply, with its prompt and its empty message in the history, as a client leaves them."""
    prompt = Message("user", text, None)
    History().save(Chat(), [prompt, reply := Message("assistant", "", prompt.id)])
    defaults = {"turns": [Turn("user", text)], "history": bytes(paths.history_file())}
    return m.Generate(id=reply.id, sent_at=0, **defaults | fields)


async def accepted(client, *requests):
    for one in requests:
        client.send(one)
        await client.expect(m.Snapshot, lambda snapshot, one=one: snapshot.id == one.id)
    return requests


async def answer(rank, *pieces):
    wanted = await rank.expect(m.Generate)
    rank.send(*records(wanted.id, pieces))
    return wanted


async def saved_reply(wanted):
    return await until(lambda: (reply := History().reply(wanted.id)) and reply.finish_reason and reply)


async def test_status_tells_the_truth_from_before_the_load_until_after_a_crash(engine):
    assert not (await engine.status()).running
    client = await engine.attach()
    loading = await engine.status(lambda status: status.pids)
    assert (loading.running, loading.ready, loading.options) == (True, False, OPTIONS)

    rank = await engine.become_rank_zero()
    assert rank.pid == loading.pids[0]
    os.kill(rank.pid, signal.SIGKILL)
    assert "SIGKILL" in (await client.expect(m.Failed)).problem.cause
    crashed = await engine.status()
    assert (crashed.running, crashed.ready, crashed.pids) == (False, False, [])
    assert "SIGKILL" in crashed.problem.cause

    client.hang_up()
    await asyncio.wait_for(engine.running, 30)
    assert tpuchat_json("engine", "status")["problem"] == crashed.problem.cause


async def test_an_engine_that_was_stopped_leaves_no_problem_to_report(engine):
    client, _ = await engine.attach(), await engine.become_rank_zero()
    exits.write_reason(Problem("Rank 1 lost rank 0."))
    client.send(m.Shutdown())
    await asyncio.wait_for(engine.running, 30)
    assert tpuchat_json("engine", "status")["problem"] is None


async def test_a_rank_that_is_stopped_before_its_first_heartbeat_is_frozen_until_it_goes_on(engine):
    client = await engine.attach()
    [pid] = (await engine.status(lambda status: status.pids)).pids
    os.kill(pid, signal.SIGSTOP)
    assert (await engine.status(lambda status: status.problem)).problem.cause.startswith("Rank 0 is frozen")
    os.kill(pid, signal.SIGCONT)
    await client.expect(m.Readings, lambda readings: readings.ranks)
    await client.expect(m.Readings, lambda readings: not readings.ranks)


async def test_messages_sent_while_the_model_loads_are_answered_and_saved_after_a_hangup(engine):
    client = await engine.attach(keep_warm_s=0)
    first, second = await accepted(client, request("One"), request("Two"))
    client.hang_up()
    await engine.status(lambda status: status.clients == 0)
    rank = await engine.become_rank_zero()
    assert [(await answer(rank, "a", piece)).id for piece in "bc"] == [first.id, second.id]
    await asyncio.wait_for(engine.running, 30)
    assert [History().reply(one.id).text for one in (first, second)] == ["ab", "ac"]
    assert has_ended(rank.pid)


async def test_a_queued_message_gets_the_whole_of_the_reply_before_it_in_its_prompt(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    first = request("One")
    turns = [Turn("user", "One"), Turn("assistant", "Ha"), Turn("user", "Two")]
    await accepted(client, first, request(turns=turns, unfinished_turns={1: first.id}))
    await answer(rank, "Ha", "lf")
    assert [turn.content for turn in (await rank.expect(m.Generate)).turns] == ["One", "Half", "Two"]


async def test_a_client_that_stops_reading_holds_nobody_up_and_gets_the_whole_reply_later(engine):
    stalled, rank = await engine.attach(), await engine.become_rank_zero()
    [wanted] = await accepted(stalled, request())
    pieces = [f"{number:01000}" for number in range(3000)]
    await answer(rank, *pieces)
    assert (await saved_reply(wanted)).text == "".join(pieces)
    last = await stalled.expect(m.Snapshot, lambda snapshot: snapshot.reply.finish_reason)
    assert last.reply.text == "".join(pieces)
    assert len(stalled.all_heard(m.Token)) < len(pieces)  # The front did not hoard them.


async def test_a_client_that_follows_late_misses_no_token_and_gets_none_twice(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    [wanted] = await accepted(client, request())
    start, a, b, c, end = records((await rank.expect(m.Generate)).id, "abc")
    rank.send(start, a, b)
    await client.expect(m.Token, lambda token: token.text == "b")
    (late := await engine.attach()).send(m.Follow(wanted.id))
    assert (await late.expect(m.Snapshot)).reply.text == "ab"
    rank.send(c, end)
    await late.expect(m.Snapshot)
    assert [token.text for token in late.all_heard(m.Token)] == ["c"]
    assert History().reply(wanted.id).finish_reason == "eos"  # It is saved before any client hears of its end.


async def test_the_request_that_kills_the_ranks_is_sent_once_and_those_behind_it_go_to_new_ones(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    fatal, innocent = await accepted(client, request(), request())
    rank.send(*records((await rank.expect(m.Generate)).id, "abc")[:2])
    await client.expect(m.Token)
    os.kill(rank.pid, signal.SIGKILL)
    refusal = await client.expect(m.Refused)
    assert (refusal.id, "SIGKILL" in refusal.problem.cause) == (fatal.id, True)
    cut = History().reply(fatal.id)
    assert (cut.text, cut.finish_reason, cut.notices) == ("a", "cancelled", [refusal.problem.cause])

    rank = await engine.become_rank_zero(replacing=rank.pid)
    assert (await answer(rank, "d")).id == innocent.id
    assert (await saved_reply(innocent)).text == "d"


async def test_a_model_that_fails_to_load_is_not_tried_again_and_the_waiting_message_says_why(engine):
    client = await engine.attach()
    [wanted] = await accepted(client, request())
    client.hang_up()
    os.kill((await engine.status(lambda status: status.pids)).pids[0], signal.SIGSEGV)
    await asyncio.wait_for(engine.running, 30)
    assert "Segmentation fault" in History().reply(wanted.id).notices[0]


async def test_a_cancel_ends_a_queued_reply_at_once_and_is_passed_on_for_a_running_one(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    running, queued, last = await accepted(client, request(), request(), request())
    *first_records, end = records((await rank.expect(m.Generate)).id, "a")
    rank.send(*first_records)
    await client.expect(m.Token)
    client.send(m.Cancel(queued.id), m.Cancel(running.id))
    assert (await saved_reply(queued)).finish_reason == "cancelled"
    assert (await rank.expect(m.Cancel)).id == running.id
    rank.send(end)
    assert (await rank.expect(m.Generate)).id == last.id


async def test_stopping_ends_the_ranks_and_saves_every_reply_as_far_as_it_got(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    running, queued = await accepted(client, request(), request())
    rank.send(*records((await rank.expect(m.Generate)).id, "abc")[:3])
    await client.expect(m.Token, lambda token: token.text == "b")
    os.kill(rank.pid, signal.SIGSTOP)
    (await engine.connect()).send(m.Shutdown())
    await asyncio.wait_for(engine.running, 30)
    replies = [History().reply(one.id) for one in (running, queued)]
    assert [(reply.text, reply.finish_reason) for reply in replies] == [("ab", "cancelled"), ("", "cancelled")]
    assert has_ended(rank.pid)


async def test_a_client_leaves_at_once_during_a_compile_and_the_engine_lives_for_the_other(engine):
    leaving, rank, staying = await engine.attach(), await engine.become_rank_zero(), await engine.attach()
    rank.send(m.Compiling("decode", "1 x 64", "", 0))  # And then it is silent, as when a compile holds the GIL.
    await leaving.expect(m.Compiling)
    leaving.send(m.Leave(keep=False))
    assert (await leaving.expect(m.Left)).engine == "staying"
    status = await engine.status()
    assert (status.running, status.activity.startswith("Compiling decode")) == (True, True)
    await accepted(staying, request())
    await answer(rank, "a")
    await staying.expect(m.Token)


async def test_the_last_client_to_quit_leaves_the_message_of_one_that_hung_up_to_be_answered(engine):
    gone, rank, quitting = await engine.attach(), await engine.become_rank_zero(), await engine.attach()
    [wanted] = await accepted(gone, request())
    gone.hang_up()
    await engine.status(lambda status: status.clients == 1)
    quitting.send(m.Leave(keep=False))
    assert (await quitting.expect(m.Left)).engine == "finishing"
    assert (await engine.attach(OTHER_OPTIONS)).heard[-1].in_use
    await answer(rank, "a")
    await asyncio.wait_for(engine.running, 30)
    assert History().reply(wanted.id).finish_reason == "eos"


async def test_a_rank_that_hangs_in_prefill_is_reported_as_stalled(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    rank.send(m.Progress(m.Phase.PREFILL, "Words that no code reads"))
    async with asyncio.timeout(30):
        while not (status := await engine.status()).problem:
            rank.send(m.Heartbeats([RankReading(rank=0, host="far", pid=rank.pid, state="reading the prompt")]))
            await client.expect(m.Readings)
    assert status.problem.cause.startswith("Rank 0 is stalled")


async def test_the_queue_and_what_a_new_client_is_told_are_bounded(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    rank.send(*(m.Notice(f"Notice {number}") for number in range(1000)))
    await client.expect(m.Notice, lambda notice: notice.text == "Notice 999")
    replayed = (await engine.attach()).all_heard(m.Notice)
    assert (len(replayed), replayed[-1].text) == (broadcast.NOTICES_KEPT, "Notice 999")

    requests = [m.Generate(secrets.token_hex(8), [], 0) for _ in range(scheduler.MAX_JOBS + 1)]
    client.send(*requests)
    refusal = await client.expect(m.Refused)
    assert (refusal.id, "64 requests waiting" in refusal.problem.cause) == (requests[-1].id, True)


async def test_a_full_queue_does_not_keep_a_client_from_restarting_the_ranks(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    client.send(*(m.Generate(secrets.token_hex(8), [], 0) for _ in range(scheduler.MAX_JOBS)))
    client.send(m.Load("restart", engine.launch(), restart=True))
    assert isinstance(await client.expect(m.Answer | m.Refused, lambda response: response.id == "restart"), m.Answer)
    assert has_ended(rank.pid)


async def test_a_client_that_came_to_share_a_change_is_refused_if_that_change_is(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    client.send(m.Load("load", engine.launch(OTHER_OPTIONS)))
    query = await rank.expect(m.Ask)
    (late := await engine.connect()).send(m.Attach("attach", engine.launch(OTHER_OPTIONS), 0))
    await engine.status(lambda status: status.clients == 2)
    rank.send(m.Refused(query.id, Problem("It does not fit.")))
    assert (await late.expect(m.Answer | m.Refused)).in_use
    assert (await engine.status()).pids == [rank.pid]


async def test_a_client_that_quits_does_not_cancel_a_reply_that_it_has_stopped_following(engine):
    gone, _, quitting = await engine.attach(), await engine.become_rank_zero(), await engine.attach()
    [wanted] = await accepted(gone, request())
    gone.hang_up()
    await engine.status(lambda status: status.clients == 1)
    quitting.send(m.Follow(wanted.id), m.Unfollow(wanted.id), m.Leave(keep=False))
    assert (await quitting.expect(m.Left)).engine == "finishing"


async def test_a_new_client_is_not_told_about_an_adapter_that_has_been_replaced(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    rank.send(m.Notice("Old", about_adapter=True), m.Notice("Using a CPU"))
    rank.send(m.Planned(OPTIONS.model, "cpu", {}), m.Notice("New", about_adapter=True))
    await client.expect(m.Notice, lambda notice: notice.text == "New")
    assert [notice.text for notice in (await engine.attach()).all_heard(m.Notice)] == ["Using a CPU", "New"]


async def test_a_new_client_is_not_told_of_a_wait_that_is_over(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    rank.send(m.Notice("Waiting for chips", until_ready=True), scripted.ready(OPTIONS, [rank.pid]), m.Notice("Other"))
    await client.expect(m.Notice, lambda notice: notice.text == "Other")
    assert [notice.text for notice in (await engine.attach()).all_heard(m.Notice)] == ["Other"]


async def test_a_warm_engine_never_answers_for_chips_that_it_was_not_started_on(engine, monkeypatch):
    async def response(visible):
        monkeypatch.setenv("TPU_VISIBLE_DEVICES", visible)
        return type((await engine.attach()).heard[-1])

    assert await response("0") is m.Answer
    await engine.become_rank_zero()
    assert [await response(visible) for visible in ("3", "0", "")] == [m.Refused, m.Answer, m.Answer]


async def test_bytes_that_are_no_message_cost_only_their_sender_its_connection(engine):
    client, rank, broken = await engine.attach(), await engine.become_rank_zero(), await engine.attach()
    broken.send_bytes(b"\0\0\0\3abc")
    await broken.expect(m.Failed)
    await accepted(client, request())
    await answer(rank, "a")
    await client.expect(m.Token)
    assert client.all_heard(m.Failed) == []


async def test_a_question_is_refused_when_the_ranks_end_before_they_answer(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    client.send(m.Ask("question", queries.Tokenize("Hello")))
    await rank.expect(m.Ask)
    os.kill(rank.pid, signal.SIGKILL)
    assert (await client.expect(m.Refused)).id == "question"


async def test_a_history_that_cannot_be_written_is_named_in_the_reply(engine, tmp_path):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    (damaged := tmp_path / "damaged.db").write_text("This is no database. " * 100)
    await accepted(client, request(history=bytes(damaged)))
    await answer(rank, "a")
    reply = (await client.expect(m.Snapshot, lambda snapshot: snapshot.reply.finish_reason)).reply
    assert (reply.text, reply.notices[0].startswith("This reply was not saved")) == ("a", True)


async def test_files_that_change_are_loaded_before_the_next_reply_and_a_trainers_log_does_not_count(engine, tmp_path):
    (weights := tmp_path / "model.safetensors").write_text("old")
    client, rank = await engine.attach(), await engine.become_rank_zero(fingerprints.take([str(tmp_path)]))
    (tmp_path / "trainer_state.json").write_text("{}")
    await accepted(client, request())
    await answer(rank, "a")

    before = weights.stat()
    weights.write_text("new")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` would.
    assert (await client.expect(m.FilesChanged)).names == [str(tmp_path)]
    [wanted] = await accepted(client, request())
    question = await rank.expect(m.Ask | m.Generate)
    assert question.query == queries.Reconfigure(OPTIONS)
    rank.send(m.Answer(question.id, msgspec.Raw(msgspec.msgpack.encode(False))))
    assert "have changed, so they are being loaded again" in (await client.expect(m.Notice)).text
    rank = await engine.become_rank_zero(fingerprints.take([str(tmp_path)]), replacing=rank.pid)
    assert (await rank.expect(m.Generate)).id == wanted.id


async def test_a_message_passes_the_background_requests_that_wait_but_not_the_one_that_runs(engine):
    client, rank = await engine.attach(), await engine.become_rank_zero()
    running, waiting, first, second = await accepted(
        client, request(background=True), request(background=True), request(), request()
    )
    assert [(await answer(rank, "Hi")).id for _ in range(4)] == [running.id, first.id, second.id, waiting.id]
