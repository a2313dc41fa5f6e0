"""The server's end of one client's connection."""

import queue
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tpuchat.protocol import wire
from tpuchat.protocol.messages import Command, Event


class ClientConnection:
    """One connected client. Events are written from a separate thread, so a slow client cannot stall the model."""

    def __init__(self, connection: socket.socket) -> None:
        self.keep_warm_s = 0.0
        self._connection = connection
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def commands(self) -> Iterator[Command]:
        """Yield the client's commands until it disconnects or sends something invalid."""
        with suppress(OSError, msgspec.DecodeError), self._connection.makefile("rb") as stream:
            while command := wire.read_command(stream):
                yield command

    def send(self, event: Event) -> None:
        self._outbox.put(wire.frame(event))

    def close(self) -> None:
        """Close the connection once the queued events are written, waiting at most one second for that."""
        self._outbox.put(None)
        self._writer.join(timeout=1)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _write(self) -> None:
        with suppress(OSError):
            while data := self._outbox.get():
                self._connection.sendall(data)
