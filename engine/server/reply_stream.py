"""A reply as the server holds it, so that any client can leave, come back and be brought up to date."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from tpuchat.errors import Failure
from tpuchat.protocol.messages import Generate, Refused, ReplyEvent, Snapshot, Token
from tpuchat.protocol.records import Problem, Reply
from tpuchat.store.history import History

log = logging.getLogger(__name__)
Listener = Callable[[ReplyEvent], None]


class ReplyStream:
    def __init__(self, request: Generate) -> None:
        self.request = request
        self.cancelled = False
        self.ended = False
        self._started = False
        self._reply = Reply()
        self._refusal: Refused | None = None
        self._listeners: set[Listener] = set()
        self._lock = threading.RLock()

    def follow(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.add(listener)
            listener(self._refusal or Snapshot(self.request.id, self._reply))

    def unfollow(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.discard(listener)

    def cancel(self) -> None:
        """End the reply: at once if it is still queued, and otherwise within a few tokens."""
        with self._lock:
            self.cancelled = True
            if not self._started and not self.ended:
                self.apply(Snapshot(self.request.id, replace(self._reply, finish_reason="cancelled")))

    def try_start(self) -> bool:
        """Mark the reply as started. Returns False if it was cancelled while it was queued."""
        with self._lock:
            self._started = not self.ended
            return self._started

    def apply(self, record: Snapshot | Token) -> None:
        """Bring the reply up to date and tell its listeners. If it ends with none left, save it for them."""
        with self._lock:
            if isinstance(record, Token):
                record.add_to(self._reply)
            else:
                self._reply, self.ended = record.reply, record.reply.finish_reason is not None
            self._tell(record)
            if self.ended and not self._listeners:
                self.save()

    def refuse(self, problem: Problem) -> None:
        with self._lock:
            self.ended, self._refusal = True, Refused(self.request.id, problem)
            self._tell(self._refusal)

    def save(self) -> None:
        """Save the reply to the history. Clients usually do that, but the engine may be gone before one returns."""
        try:
            with self._lock, closing(History()) as history:
                history.save_reply(self.request.id, self._reply)
        except Failure as failure:
            log.warning("The reply could not be saved: %s", failure)

    def _tell(self, event: ReplyEvent) -> None:
        for listener in self._listeners:
            listener(event)
