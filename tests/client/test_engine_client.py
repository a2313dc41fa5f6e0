"""The real client and session, against a scripted front."""

import asyncio
import subprocess

import msgspec
import psutil
import pytest

from tests.support import scripted
from tests.support.driving import chatter, tpuchat
from tests.support.scripted import Peer, records, until
from tpuchat import paths
from tpuchat.client import engine_client, process
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol import queries, wire
from tpuchat.protocol.records import Problem
from tpuchat.store.history import Chat, History

FRONT_PID = 0
IDLE = m.Status(
    options=None, running=False, ready=False, busy=False, clients=0, device=None, pids=[], activity="", problem=None
)


class Listener:
    def __init__(self):
        self.status = IDLE
        self._connections = asyncio.Queue()

    def on_connection(self, reader, writer):
        (front := Peer(reader, writer, wire.COMMANDS)).send(m.Hello(wire.VERSION, FRONT_PID), self.status)
        self._connections.put_nowait(front)

    async def accept(self):
        """Return the front's end of the next connection, and the Attach that came over it."""
        front = await asyncio.wait_for(self._connections.get(), 30)
        return front, await front.expect(m.Attach)

    async def attach(self):
        front, attach = await self.accept()
        front.send(
            scripted.ready(attach.launch.options), m.Answer(attach.id, msgspec.Raw(msgspec.msgpack.encode(None)))
        )
        return front


@pytest.fixture
async def listener():
    with paths.socket_address() as address:
        server = await asyncio.start_unix_server((accepting := Listener()).on_connection, address)
    yield accepting
    server.close()


@pytest.fixture
async def chat(listener, monkeypatch):
    monkeypatch.setattr(engine_client, "_LEAVE_SECONDS", 0)
    await (session := chatter(model="team/model")).start()
    yield session
    await session.close(keep=True)


async def test_a_message_typed_early_is_sent_once_to_the_engine_that_answers(listener, chat):
    message = chat.send("Hello")
    exiting, _ = await listener.accept()
    exiting.hang_up()
    front = await listener.attach()
    assert (await front.expect(m.Generate)).id == message.id
    front.hang_up()
    await chat.until(lambda: chat.engine.problem)

    await chat.controller.restart()
    front = await listener.attach()
    following = chat.send("Again")
    assert (await front.expect(m.Generate)).id == following.id


async def test_a_client_does_not_write_a_reply_that_the_front_is_writing(listener, chat):
    front, message = await listener.attach(), chat.send("Hello")
    front.send(*records((await front.expect(m.Generate)).id, "abc")[:-1])
    await chat.until(lambda: message.content == "abc")
    await chat.close(keep=True)
    saved = History().reply(message.id)
    assert (saved.text, saved.finish_reason) == ("", None)


async def test_when_the_front_dies_the_client_saves_what_it_has_and_says_why(listener, chat):
    front, message = await listener.attach(), chat.send("Hello")
    front.send(*records((await front.expect(m.Generate)).id, "abc")[:3])
    front.hang_up()
    await chat.until(lambda: chat.engine.problem)
    saved = History().reply(message.id)
    assert (saved.text, saved.finish_reason, saved.notices) == (
        "ab",
        "cancelled",
        ["The engine ended during this reply."],
    )


async def test_a_reply_that_the_front_finished_before_it_died_is_taken_from_the_history(listener, chat):
    front, message = await listener.attach(), chat.send("Hello")
    start, first, *_, end = records((await front.expect(m.Generate)).id, "abc")
    History().save_reply(message.id, end.reply)
    front.send(start, first)
    front.hang_up()
    await chat.until(lambda: chat.engine.problem)
    assert (message.content, History().reply(message.id), chat.observer.refusals) == ("abc", end.reply, [])


async def test_a_client_leaves_its_reply_to_a_front_that_closes_the_connection_and_lives(listener, chat, monkeypatch):
    front, message = await listener.attach(), chat.send("Hello")
    front.send(*records((await front.expect(m.Generate)).id, "abc")[:3])
    monkeypatch.setattr(process, "running_pid", lambda: FRONT_PID)
    front.hang_up()
    await chat.until(lambda: chat.engine.problem)
    assert History().reply(message.id).finish_reason is None


async def test_a_client_that_is_refused_as_it_quits_does_not_kill_the_engine(listener, chat, monkeypatch):
    monkeypatch.setattr(engine_client, "_LEAVE_SECONDS", 30)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as others_engine:
        family = [psutil.Process(others_engine.pid)]
        monkeypatch.setattr(process, "family", lambda: family)
        front, attach = await listener.accept()
        closing = asyncio.create_task(chat.close(keep=False))
        await front.expect(m.Leave)
        front.send(m.Refused(attach.id, Problem("It is in use."), in_use=True))
        await closing
        assert others_engine.poll() is None


@pytest.mark.parametrize(("revision", "trusted"), [("v1", True), ("v2", False)])
async def test_a_continued_chat_may_run_hub_code_only_in_the_engine_that_already_does(listener, revision, trusted):
    running = chatter(model="team/model", revision="v1", trust_remote_code=True).settings.engine
    listener.status = msgspec.structs.replace(IDLE, options=running, running=True)
    (session := chatter()).controller.continue_with(Chat(model="team/model", settings={"revision": revision}))
    await session.controller.start("team/model")
    options = session.settings.engine
    await session.client.close(keep=True)
    assert (options.revision, options.trust_remote_code) == (revision, trusted)


async def test_a_question_fails_when_the_front_dies(listener, chat):
    front = await listener.attach()
    await chat.ready()
    asking = asyncio.create_task(chat.client.ask(queries.Tokenize("Hello"), object))
    await front.expect(m.Ask)
    front.hang_up()
    with pytest.raises(Failure, match="disconnected before it answered"):
        await asking


async def test_a_silent_front_is_shown_as_frozen_and_in_the_end_given_up_on(listener, chat, monkeypatch):
    monkeypatch.setattr(engine_client, "TICK_SECONDS", 0.005)
    _front = await listener.attach()  # Python 3.13 closes a connection that nothing refers to.
    await chat.until(lambda: "frozen" in chat.engine.trouble)
    await chat.until(lambda: chat.engine.problem)
    assert "tpuchat engine stop" in chat.engine.problem.fix


async def test_an_error_in_the_observer_reaches_its_owner_and_the_connection_lives(listener, chat):
    failures = []
    chat.observer.notice, chat.observer.failed = lambda _: 1 / 0, failures.append
    front = await listener.attach()
    front.send(m.Notice("Anything"), m.Progress(m.Phase.DECODE, "Writing"))
    await until(lambda: chat.engine.activity == "Writing")
    assert [type(error) for error in failures] == [ZeroDivisionError]


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        (b"\0\0\0\3abc", "tpuchat.log"),
        (wire.frame(m.Failed(Problem("The chip is on fire."))), "The chip is on fire."),
        (b"", "The engine exited without giving a reason."),
    ],
)
async def test_ask_ends_with_an_error_whatever_the_front_does_in_place_of_replying(listener, sent, shown):
    asking = asyncio.create_task(asyncio.to_thread(tpuchat, "ask", "Hello", "-m", "team/model", status=1))
    front = await listener.attach()
    await front.expect(m.Generate)
    front.send_bytes(sent)
    front.hang_up()
    assert shown in (await asking).stderr
