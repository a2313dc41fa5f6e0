"""The front's end of one client's connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from tpuchat.protocol import wire
from tpuchat.protocol.messages import Answer, Command, Event, Refused
from tpuchat.protocol.records import Problem

BEHIND_BYTES = 256 * 1024
MAX_UNSENT_BYTES = 128 * 1024**2


class ClientConnection:
    """One connected client. Sending never waits, so a client that has stopped reading holds nobody up."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.keep_warm_s = 0.0
        self._reader, self._writer = reader, writer

    @property
    def is_behind(self) -> bool:
        """Whether so much is waiting for this client that it should be sent only what it cannot do without."""
        return self._writer.transport.get_write_buffer_size() > BEHIND_BYTES

    async def commands(self) -> AsyncIterator[Command]:
        while command := await wire.read(self._reader, wire.COMMANDS):
            yield command

    def send(self, event: Event) -> None:
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self._writer.transport.abort()
        elif not self._writer.is_closing():
            self._writer.write(wire.frame(event))

    def answer(self, request_id: str) -> None:
        """Confirm a request that has no result."""
        self.send(Answer(request_id, msgspec.Raw(msgspec.msgpack.encode(None))))

    def refuse(self, request_id: str, problem: Problem, in_use: bool = False) -> None:
        self.send(Refused(request_id, problem, in_use))

    async def close(self) -> None:
        """Close the connection once everything has been sent, waiting at most one second for that."""
        self._writer.close()
        with suppress(OSError):
            await asyncio.wait_for(asyncio.shield(self._writer.wait_closed()), 1)
        self._writer.transport.abort()
