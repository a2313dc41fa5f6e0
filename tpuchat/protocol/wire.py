"""Encodes messages for the socket. Each is a four-byte length followed by msgpack."""

import asyncio
from typing import BinaryIO

import msgspec

import tpuchat
from tpuchat.protocol.messages import Command, Event

VERSION = f"{tpuchat.__version__}/2"  # Increase the last number when a message changes within a release.
_LENGTH_BYTES = 4

_commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_events: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)


def frame(message: Command | Event) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read_command(stream: BinaryIO) -> Command | None:
    """Read the next command, or return None once the client has disconnected."""
    length = int.from_bytes(stream.read(_LENGTH_BYTES))
    body = stream.read(length)
    return _commands.decode(body) if body and len(body) == length else None


async def read_event(stream: asyncio.StreamReader) -> Event | None:
    """Read the next event, or return None once the engine has disconnected."""
    try:
        length = int.from_bytes(await stream.readexactly(_LENGTH_BYTES))
        return _events.decode(await stream.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
