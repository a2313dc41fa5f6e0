"""Using tpuchat as a script or a user would."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import tiny
from tpuchat import paths
from tpuchat.client.connection import Connection
from tpuchat.config.settings import Settings
from tpuchat.engine.text.chat_template import common_prefix_len
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Snapshot
from tpuchat.session.session import Observer, Session
from tpuchat.store.history import History

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
TPUCHAT = [sys.executable, "-m", "tpuchat"]
SHARED = {"device": "cpu", "compile": "never", "context": 16384}  # So long that a reply is still going when stopped.
PATIENCE = 300  # Seconds. Only a hang gets near it.


def tpuchat(*arguments, stdin=b"", status=0, env=None):
    done = subprocess.run(
        [*TPUCHAT, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        timeout=PATIENCE,
        env=os.environ | (env or {}),
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return done


def tpuchat_json(*arguments, **options):
    return json.loads(tpuchat(*arguments, "--json", **options).stdout)


def flags_for(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def refusal(work, *arguments, **options):
    """The message of the Failure that `work` raises."""
    with pytest.raises(Failure) as caught:
        work(*arguments, **options)
    return str(caught.value)


def plant(monkeypatch, fault):
    """Give the engines that this test starts one of the faults in faults/sitecustomize.py."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/faults"))
    monkeypatch.setenv("TPUCHAT_TEST_FAULT", fault)


def finish_reasons(monkeypatch):
    """A list that gets the finish reason of each reply that the engine reports to this process, wanted or not."""
    reasons, receive = [], Connection.receive

    async def spying(connection):
        event = await receive(connection)
        if isinstance(event, Snapshot) and event.reply.finish_reason:
            reasons.append(event.reply.finish_reason)
        return event

    monkeypatch.setattr(Connection, "receive", spying)
    return reasons


def saved_replies():
    """The replies in the history, oldest first."""
    history = History()
    messages = [message for chat in history.chats() for message in history.messages(chat.id)]
    messages.sort(key=lambda message: message.created_at)
    return [history.reply(message.id) for message in messages if message.role == "assistant"]


def play_models(folder, device, mode, cases, ranks=1):
    """`cases` pairs a model's folder with tp_plan overrides. A third item is the `quantize` setting."""
    result = folder / "played.json"
    command = ["-m", "tests.support.play_models", device, mode, str(result), *map(json.dumps, cases)]
    if ranks > 1:
        command = ["-m", "tests.support.under_torchrun", device, str(ranks), *command]
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(result.read_text())


def wait_for(condition):
    """For what gives no event to wait on, such as another process ending."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened"
        time.sleep(0.05)
    return result


def has_ended(pid):
    """Whoever should reap it may be slow to."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Recorder(Observer):
    def __init__(self):
        self.notices, self.refusals, self.changed = [], [], asyncio.Event()

    def engine_changed(self, event):
        self.changed.set()

    def reply_grew(self, message, reply):
        self.changed.set()

    def reply_ended(self, message, reply, refusal):
        self.refusals += [refusal] if refusal else []
        self.changed.set()

    def notice(self, text):
        self.notices.append(text)


class Chatter(Session):
    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                self.observer.changed.clear()
                await self.observer.changed.wait()

    async def finished(self, message):
        await self.until(lambda: message not in self.replies or self.engine.problem)
        assert self.engine.problem is None
        return self.conversation.reply(message)

    async def say(self, text):
        return await self.finished(self.send(text))

    async def assert_stops_and_cancels_are_exact(self, folder):
        """End the last reply at a stop string and then by cancelling, and see a new turn go on from the cache."""
        await self.change({"temperature": 0, "max_new_tokens": 8})
        whole = await self.finished(self.regenerate())
        words = whole.text.split()
        await self.change({"stop": [" ".join(words[2:4])]})
        stopped = await self.finished(self.regenerate())
        assert (stopped.finish_reason, stopped.text.split()) == ("stop", words[:2])

        await self.change({"stop": [], "max_new_tokens": 10_000})
        message = self.regenerate()
        await self.until(lambda: self.conversation.reply(message).token_ids)
        self.replies.cancel()
        cancelled = await self.finished(message)
        assert cancelled.finish_reason == "cancelled"
        tiny.assert_greedy(cancelled, folder, count=len(cancelled.token_ids))

        await self.change({"max_new_tokens": 4})
        following = await self.say("w9")
        tiny.assert_greedy(following, folder)
        fed = cancelled.prompt_token_ids + cancelled.token_ids[:-1]
        assert following.cached_tokens == common_prefix_len(fed, following.prompt_token_ids)

    async def ready(self):
        state = await asyncio.wait_for(self.client.wait_until_ready(), PATIENCE)
        assert state.problem is None
        return state.loaded


def chatter(**settings):
    return Chatter(Settings.load({"device": "cpu", "compile": "never"} | settings), Recorder())


@asynccontextmanager
async def chatting(keep=False, **settings):
    session = chatter(**settings)
    await session.start()
    try:
        yield session
    finally:
        await session.close(keep or paths.run_folder().parent.is_symlink())
