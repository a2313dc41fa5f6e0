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
        """A reply that still waits its turn ends at once; one under way, at its next token."""
        with self._lock:
            self.cancelled = True
            if not self._started and not self.ended:
                self.finish(replace(self._reply, finish_reason="cancelled"))

    def take_turn(self) -> bool:
        with self._lock:
            self._started = not self.ended
            return self._started

    def begin(self, reply: Reply) -> None:
        with self._lock:
            self._reply = reply
            self._tell(Snapshot(self.request.id, reply))

    def add(self, token: Token) -> None:
        with self._lock:
            token.add_to(self._reply)
            self._tell(token)

    def finish(self, reply: Reply) -> None:
        with self._lock:
            self.ended = True
            self.begin(reply)
            if not self._listeners:
                self.save()

    def refuse(self, problem: Problem) -> None:
        with self._lock:
            self.ended, self._refusal = True, Refused(self.request.id, problem)
            self._tell(self._refusal)

    def save(self) -> None:
        """For when no client is left to do it: the engine may be gone before one returns."""
        try:
            with self._lock, closing(History()) as history:
                history.save_reply(self.request.id, self._reply)
        except Failure as failure:
            log.warning("The reply could not be saved: %s", failure)

    def _tell(self, event: ReplyEvent) -> None:
        for listener in self._listeners:
            listener(event)
