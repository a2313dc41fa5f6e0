"""The queue of replies that this client is waiting for."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tpuchat.client.engine_client import EngineClient
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session.conversation import Conversation
from tpuchat.store.history import Message

_SAVE_SECONDS = 0.5


@dataclass
class PendingReply:
    """A reply that has been requested and has not ended yet."""

    conversation: Conversation
    message: Message
    command: m.Generate | m.Follow  # Follow if the reply was requested earlier, or by another client.
    reply: Reply
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: Problem | None = None


class ReplyQueue:
    """Sends requests to the engine one at a time, because each prompt includes the text of the reply before it.

    The queue is truthy while any reply is pending.
    """

    def __init__(self, client: EngineClient, on_end: Callable[[PendingReply, Problem | None], None]) -> None:
        self._client = client
        self._on_end = on_end
        self._pending: deque[PendingReply] = deque()
        self._save_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._pending)

    def __contains__(self, message: Message) -> bool:
        return any(pending.message is message for pending in self._pending)

    @property
    def current(self) -> PendingReply | None:
        return self._pending[0] if self._pending else None

    async def wait_for(self, message: Message) -> Reply:
        """Wait until a pending reply ends, and return it. Raise Failure if the engine refused it."""
        pending = next(pending for pending in self._pending if pending.message is message)
        await pending.ended.wait()
        if pending.refusal:
            raise Failure.of(pending.refusal)
        return pending.reply

    def add(self, pending: PendingReply) -> None:
        pending.conversation.set_reply(pending.message, pending.reply)
        pending.conversation.save()  # Save first, so that a crash cannot lose the prompt.
        self._pending.append(pending)
        if len(self._pending) == 1:
            self._send(pending)

    def cancel(self) -> None:
        """Cancel every pending reply. The current one ends when the engine confirms it, or now if it cannot."""
        while len(self._pending) > 1:
            self._close(self._pending.pop())
        if self._pending and not self._client.cancel(self._pending[0].message.id):
            self._end()

    def cancel_or_unfollow(self) -> None:
        """Cancel the replies that this client requested. Only stop following the rest, which may be another's."""
        followed = [pending for pending in self._pending if isinstance(pending.command, m.Follow)]
        for pending in followed:
            self._client.forget(pending.message.id)
        self._pending = deque(pending for pending in self._pending if isinstance(pending.command, m.Generate))
        self.cancel()

    def handle(self, event: m.ReplyEvent) -> None:
        """Apply an event from the engine to the current reply, and save the reply from time to time."""
        pending = self._pending[0]
        if isinstance(event, m.Refused):
            self._end(event.problem)
            return
        if isinstance(event, m.Snapshot):
            pending.reply = event.reply
        else:
            event.add_to(pending.reply)
        pending.conversation.set_reply(pending.message, pending.reply)
        if pending.reply.finish_reason:
            self._end()
        elif (started := time.monotonic()) > self._save_at and pending.reply.token_ids:
            pending.conversation.save()
            # A longer reply takes longer to save, so wait longer to keep saving a small share of the time.
            self._save_at = started + max(_SAVE_SECONDS, 30 * (time.monotonic() - started))

    def engine_lost(self) -> None:
        """End the current reply where it is. If it has no tokens yet, leave it queued for the next engine."""
        if self.current and self.current.reply.token_ids:
            self.current.reply.notices.append("The engine ended during this reply.")
            self._end()

    def _send(self, pending: PendingReply) -> None:
        if isinstance(pending.command, m.Generate):
            pending.command = replace(pending.command, turns=pending.conversation.turns_before(pending.message))
        self._client.request(pending.command)

    def _end(self, problem: Problem | None = None) -> None:
        """Remove the current reply from the queue, and send the next one."""
        pending = self._pending.popleft()
        self._client.forget(pending.message.id)
        if self._pending:
            self._send(self._pending[0])
        self._close(pending, problem)

    def _close(self, pending: PendingReply, problem: Problem | None = None) -> None:
        """Mark a reply as finished, save it, and wake whatever waits for it."""
        # Leave a followed reply unfinished, because the client that requested it may still send it.
        if problem and isinstance(pending.command, m.Follow):
            self._on_end(pending, None)
            return
        pending.reply.finish_reason = pending.reply.finish_reason or "cancelled"
        if problem:
            pending.reply.notices.append(problem.cause)
        pending.conversation.set_reply(pending.message, pending.reply)
        pending.conversation.save()
        pending.refusal = problem
        pending.ended.set()
        self._on_end(pending, problem)
