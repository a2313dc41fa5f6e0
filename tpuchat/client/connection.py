"""The client's end of a connection to the engine's socket."""

import asyncio
import os
from dataclasses import dataclass

import msgspec

from tpuchat import paths
from tpuchat.errors import Failure
from tpuchat.protocol import wire
from tpuchat.protocol.messages import Command, Event, Hello, Status

HANDSHAKE_SECONDS = 20


class Unusable(Failure):
    """An engine is running, but it does not answer or is a different version."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "End it with `tpuchat engine stop`.")


@dataclass
class Connection:
    """An open connection. `pid` and `status` are what the front reported during the handshake."""

    pid: int
    status: Status
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(command))

    async def receive(self) -> Event | None:
        """Return the next event, or None once the connection has closed."""
        return await wire.read(self._reader, wire.EVENTS)

    def close(self) -> None:
        self._writer.close()


async def connect(timeout_s: float = HANDSHAKE_SECONDS) -> Connection | None:
    """Connect and check versions. Return None if no engine is listening, even if a stale socket file exists."""
    try:
        with paths.socket_address() as address:
            reader, writer = await asyncio.open_unix_connection(address)
    except (FileNotFoundError, ConnectionError):
        return None
    connection = None
    try:
        writer.write(wire.frame(Hello(wire.VERSION, os.getpid())))
        async with asyncio.timeout(timeout_s):
            hello = await wire.read(reader, wire.EVENTS)
            if isinstance(hello, Hello) and hello.version != wire.VERSION:
                raise Unusable(f"The running engine is version {hello.version}, and this is {wire.VERSION}.")
            status = await wire.read(reader, wire.EVENTS)
            if isinstance(hello, Hello) and isinstance(status, Status):
                connection = Connection(hello.pid, status, reader, writer)
    except TimeoutError:
        raise Unusable(f"The running engine has not answered for {timeout_s:g} s.") from None
    except msgspec.DecodeError:
        raise Unusable("The running engine uses a different protocol.") from None
    finally:
        if connection is None:
            writer.close()
    return connection
