"""The replies that are owed, in order. One is with the engine; the rest wait for its text."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tpuchat.client.engine_client import Link
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session.conversation import Conversation
from tpuchat.store.history import Message

_SAVE_SECONDS = 0.5


@dataclass
class Owed:
    conversation: Conversation
    message: Message
    command: m.Generate | m.Follow
    reply: Reply
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: Problem | None = None


class ReplyQueue:
    def __init__(self, link: Link, on_end: Callable[[Owed, Problem | None], None]) -> None:
        self._link = link
        self._on_end = on_end
        self._owed: deque[Owed] = deque()
        self._save_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._owed)

    def __contains__(self, message: Message) -> bool:
        return any(owed.message is message for owed in self._owed)

    @property
    def current(self) -> Owed | None:
        return self._owed[0] if self._owed else None

    async def written(self, message: Message) -> Reply:
        """Wait for a reply that is owed. A refusal is raised."""
        owed = next(owed for owed in self._owed if owed.message is message)
        await owed.ended.wait()
        if owed.refusal:
            raise Failure.of(owed.refusal)
        return owed.reply

    def add(self, owed: Owed) -> None:
        owed.conversation.set_reply(owed.message, owed.reply)
        owed.conversation.save()  # Before it is sent.
        self._owed.append(owed)
        if len(self._owed) == 1:
            self._send(owed)

    def cancel(self) -> None:
        while len(self._owed) > 1:
            self._close(self._owed.pop())
        if self._owed and not self._link.cancel(self._owed[0].message.id):
            self._end()

    def walk_away(self) -> None:
        """Cancel, but only stop following a reply that another client may have asked for."""
        followed = [owed for owed in self._owed if isinstance(owed.command, m.Follow)]
        for owed in followed:
            self._link.forget(owed.message.id)
        self._owed = deque(owed for owed in self._owed if isinstance(owed.command, m.Generate))
        self.cancel()

    def handle(self, event: m.ReplyEvent) -> None:
        owed = self._owed[0]
        if isinstance(event, m.Refused):
            self._end(event.problem)
            return
        if isinstance(event, m.Snapshot):
            owed.reply = event.reply
        else:
            event.add_to(owed.reply)
        owed.conversation.set_reply(owed.message, owed.reply)
        if owed.reply.finish_reason:
            self._end()
        elif (started := time.monotonic()) > self._save_at and owed.reply.token_ids:
            owed.conversation.save()
            # However long the reply grows, saving it takes a small share of the time.
            self._save_at = started + max(_SAVE_SECONDS, 30 * (time.monotonic() - started))

    def engine_lost(self) -> None:
        """A reply that had begun is kept as far as it got. One that had not waits for the next engine."""
        if self.current and self.current.reply.token_ids:
            self.current.reply.notices.append("The engine ended during this reply.")
            self._end()

    def _send(self, owed: Owed) -> None:
        if isinstance(owed.command, m.Generate):
            owed.command = replace(owed.command, turns=owed.conversation.turns_before(owed.message))
        self._link.request(owed.command)

    def _end(self, problem: Problem | None = None) -> None:
        owed = self._owed.popleft()
        self._link.forget(owed.message.id)
        if self._owed:
            self._send(self._owed[0])
        self._close(owed, problem)

    def _close(self, owed: Owed, problem: Problem | None = None) -> None:
        if problem and isinstance(owed.command, m.Follow):  # It stays unfinished: its owner may yet send it.
            self._on_end(owed, None)
            return
        owed.reply.finish_reason = owed.reply.finish_reason or "cancelled"
        if problem:
            owed.reply.notices.append(problem.cause)
        owed.conversation.set_reply(owed.message, owed.reply)
        owed.conversation.save()
        owed.refusal = problem
        owed.ended.set()
        self._on_end(owed, problem)
