"""Tests a reply, or any text, for a watermark."""

from typing import Literal

from tpuchat.protocol.queries import Detect, Detection, Piece, Tokenize
from tpuchat.session.session import Session
from tpuchat.store.history import Message

_METHODS: tuple[Literal["green", "synthid"], ...] = ("green", "synthid")


async def of_reply(session: Session, message: Message) -> list[Detection]:
    reply = session.tree.reply_from_current_model(message)
    return await _detect(session, reply.token_ids, reply.sampling.watermark)


async def of_text(session: Session, text: str) -> list[Detection]:
    pieces = await session.client.ask(Tokenize(text), list[Piece])
    return await _detect(session, [piece.id for piece in pieces], "off")


async def _detect(session: Session, ids: list[int], known: str) -> list[Detection]:
    """Run the detector for the watermark `known`, or both detectors if it is "off"."""
    keys = session.settings.preferences.watermark_keys
    methods = [method for method in _METHODS if known in (method, "off")]
    return [await session.client.ask(Detect(method, keys, ids), Detection) for method in methods]
