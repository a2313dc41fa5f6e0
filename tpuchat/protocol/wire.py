"""Encodes messages for a socket. Each is a four-byte length followed by msgpack."""

import asyncio
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

import tpuchat
from tpuchat.protocol.messages import Command, Event, RankEvent, Tagged

VERSION = f"{tpuchat.__version__}/9"  # Increase the last number when a message changes within a release.
_LENGTH_BYTES = 4
_Message = TypeVar("_Message")

COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
EVENTS: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
RANK_EVENTS: msgspec.msgpack.Decoder[RankEvent] = msgspec.msgpack.Decoder(RankEvent)


def frame(message: Tagged) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


async def read(stream: asyncio.StreamReader, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message | None:
    """Read the next message, or return None once the other end has disconnected."""
    try:
        length = int.from_bytes(await stream.readexactly(_LENGTH_BYTES))
        return decoder.decode(await stream.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class Parser(Generic[_Message]):
    """Turns the bytes of a socket into messages, however they were cut up on the way."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[_Message]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[_Message]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            body = buffer[_LENGTH_BYTES:end]
            del buffer[:end]
            yield self._decoder.decode(body)
