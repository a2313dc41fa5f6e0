"""The replies that this client is waiting for."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from tpuchat.client.engine_client import EngineClient
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session.conversation import Conversation
from tpuchat.store.history import Message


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
    """Keeps the messages in memory up to date as their replies arrive. It is truthy while any reply is pending.

    The engine queues the requests and saves the replies. This saves one only if no engine is left to do that.
    """

    def __init__(self, client: EngineClient, on_end: Callable[[PendingReply], None]) -> None:
        self._client = client
        self._on_end = on_end
        self._pending: dict[str, PendingReply] = {}  # By the id of the message, oldest first.

    def __bool__(self) -> bool:
        return bool(self._pending)

    def __contains__(self, message: Message) -> bool:
        return message.id in self._pending

    @property
    def current(self) -> PendingReply | None:
        return next(iter(self._pending.values()), None)

    async def wait_for(self, message: Message) -> Reply:
        """Wait until a pending reply ends, and return it. Raise Failure if the engine refused it."""
        pending = self._pending[message.id]
        await pending.ended.wait()
        if pending.refusal:
            raise Failure.of(pending.refusal)
        return pending.reply

    def add(self, pending: PendingReply) -> None:
        pending.conversation.set_reply(pending.message, pending.reply)
        pending.conversation.save()  # Save first, so that a crash cannot lose the prompt.
        self._pending[pending.message.id] = pending
        self._client.request(pending.command)

    def cancel(self) -> None:
        """Cancel every pending reply. Those that were sent end when the engine confirms it, and the rest now."""
        for pending in reversed(list(self._pending.values())):  # The last first, so that none of them gets to start.
            if not self._client.is_unsent(pending.message.id):
                self._client.cancel(pending.message.id)
        self.drop_unsent()

    def cancel_or_unfollow(self) -> None:
        """Cancel the replies that this client requested. Only stop following the rest, which may be another's."""
        for pending in list(self._pending.values()):
            if isinstance(pending.command, m.Follow):
                self._client.unfollow(pending.message.id)
                del self._pending[pending.message.id]
        self.cancel()

    def drop_unsent(self, refusal: Problem | None = None) -> None:
        """End the replies that no engine has been asked for, as stopped or with a `refusal`."""
        for pending in list(self._pending.values()):
            if self._client.is_unsent(pending.message.id):
                self._client.withdraw(pending.message.id)
                if isinstance(pending.command, m.Generate):
                    self._save_as_stopped(pending)
                self._end(pending, refusal if isinstance(pending.command, m.Generate) else None)

    def handle(self, event: m.ReplyEvent) -> PendingReply | None:
        """Apply an event from the engine to its reply, and return that reply if it is still pending."""
        if not (pending := self._pending.get(event.id)):
            return None
        if isinstance(event, m.Refused):
            self._on_refusal(pending, event.problem)
            return None
        if isinstance(event, m.Snapshot):
            pending.reply = event.reply
        else:
            event.add_to(pending.reply)
        pending.conversation.set_reply(pending.message, pending.reply)
        if not pending.reply.finish_reason:
            return pending
        self._end(pending)
        return None

    def connection_lost(self, why: Problem | None) -> None:
        """End the replies that were sent. Those that were not wait for the next engine."""
        for pending in list(self._pending.values()):
            if self._client.is_unsent(pending.message.id):
                continue
            if not self._load_finished_reply(pending) and self._client.engine_has_exited:
                pending.reply.notices.append("The engine ended during this reply.")
                self._save_as_stopped(pending)
            self._end(pending, why if pending.reply.finish_reason in (None, "cancelled") else None)

    def _on_refusal(self, pending: PendingReply, problem: Problem) -> None:
        if self._load_finished_reply(pending):
            is_whole = pending.reply.finish_reason != "cancelled"
            self._end(pending, None if is_whole or isinstance(pending.command, m.Follow) else problem)
        elif isinstance(pending.command, m.Follow):  # Its own client may still send it, so it stays unfinished.
            self._end(pending)
        else:
            pending.reply.notices.append(problem.cause)
            self._save_as_stopped(pending)
            self._end(pending, problem)

    def _load_finished_reply(self, pending: PendingReply) -> bool:
        """Use the reply that the engine saved, if that is finished. This client may have missed some of it."""
        saved = pending.conversation.saved_reply(pending.message)
        if not (saved and saved.finish_reason):
            return False
        pending.reply = saved
        pending.conversation.set_reply(pending.message, saved)
        return True

    def _save_as_stopped(self, pending: PendingReply) -> None:
        pending.reply.finish_reason = "cancelled"
        pending.conversation.save_reply(pending.message, pending.reply)

    def _end(self, pending: PendingReply, refusal: Problem | None = None) -> None:
        del self._pending[pending.message.id]
        pending.refusal = refusal
        pending.ended.set()
        self._on_end(pending)
