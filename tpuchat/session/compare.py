"""Answers one message twice with different settings, one after the other. Both replies stay as siblings."""

import secrets
from dataclasses import dataclass
from itertools import zip_longest

from tpuchat.config.settings import Settings, Values
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.options import MAX_ALTERNATIVES
from tpuchat.protocol.records import Reply, TokenLogprobs
from tpuchat.session.compare_labels import labels
from tpuchat.session.session import Session
from tpuchat.store.history import Message


@dataclass(frozen=True)
class Side:
    """One of the two replies in a comparison."""

    label: str
    values: Values  # The settings to apply to get from the other side to this one.
    message: Message
    reply: Reply


@dataclass(frozen=True)
class Comparison:
    first: Side
    second: Side


def first_difference(first: Reply, second: Reply) -> int | None:
    """Return the index of the first token that differs, or None if the replies are the same."""
    ours, theirs = (reply.setup and (reply.setup.model, reply.setup.tokenizer) for reply in (first, second))
    if ours != theirs and _whole(first) == _whole(second):  # Two vocabularies may spell one text in different tokens.
        return None
    by_id = ours == theirs or not (first.logprobs and second.logprobs)
    left, right = (reply.token_ids if by_id else list(map(_spelling, reply.logprobs)) for reply in (first, second))
    pairs = enumerate(zip_longest(left, right))
    return next((index for index, (left_token, right_token) in pairs if left_token != right_token), None)


def token_at(reply: Reply, index: int | None) -> TokenLogprobs | None:
    """Return the record of one token, or None if the reply has ended before it or has no such records."""
    return reply.logprobs[index] if index is not None and index < len(reply.logprobs) else None


def _whole(reply: Reply) -> tuple[str, str, str | None]:
    return reply.reasoning, reply.text, reply.finish_reason


def _spelling(token: TokenLogprobs) -> str | int:
    """Tokens that are part of a character all have the same text, so only their ids tell them apart."""
    return token.id if "\ufffd" in token.text else token.text


async def compare(session: Session, given: Values) -> Comparison:
    """Answer the last message with the current settings, then with the `given` ones. Call `keep` afterwards."""
    prompt = next((message for message in reversed(session.conversation.branch) if message.role == "user"), None)
    if prompt is None:
        raise BadInput("There is no message to compare replies to.", "Send one first.")
    if "system" in given:
        raise BadInput(
            "The system prompt belongs to the chat, so it cannot be compared.", "Use /system, then regenerate."
        )
    before, changes = session.settings, session.controller.with_implied(given)
    if before.values == before.changed(changes).values:
        raise BadInput("Those are the current settings, so both sides would be the same.", "Give another value.")
    shared_seed = secrets.randbelow(2**32)  # Both sides use one seed, so that only the settings differ.
    conversation, message_count = session.conversation, len(session.conversation.messages)

    async def answer() -> tuple[Settings, Message, Reply]:
        nonlocal message_count
        seed = session.settings.sampling.seed
        chat_unchanged = session.conversation is conversation and len(conversation.messages) == message_count
        if chat_unchanged:
            overrides = {"seed": shared_seed if seed is None else seed, "logprobs": MAX_ALTERNATIVES}
            message = session.tree.request_reply(prompt.id, overrides=overrides)
            reply = await session.replies.wait_for(message)
            message_count += max(len(reply.beams), 1)
            if reply.finish_reason != "cancelled":
                return session.settings, message, reply
        raise Failure("The comparison was stopped.")

    session.replies.cancel()
    undo = before.values_to_undo(changes)
    first_settings, first_message, first = await answer()
    await session.change(changes)
    try:
        second_settings, second_message, second = await answer()
    except Failure:
        await session.change(undo)
        raise
    left, right = labels(given, (first_settings, second_settings), (first, second), session.names)
    return Comparison(Side(left, undo, first_message, first), Side(right, changes, second_message, second))


async def keep(session: Session, side: Side) -> None:
    """Continue the chat from this side's reply, and switch to its settings."""
    session.conversation.show(side.message)
    session.observer.branch_changed()
    await session.change(side.values)
