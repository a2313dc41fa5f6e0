"""One message under two set-ups, run one after the other. Both replies stay in the chat, as siblings."""

import secrets
from dataclasses import dataclass

from tpuchat.config.settings import Settings, Values
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.options import MAX_ALTERNATIVES
from tpuchat.protocol.records import Reply, TokenLogprobs
from tpuchat.session.session import Session
from tpuchat.store.history import Message


@dataclass(frozen=True)
class Side:
    label: str
    values: Values  # What leads to its set-up from the other's.
    message: Message
    reply: Reply


@dataclass(frozen=True)
class Comparison:
    first: Side
    second: Side

    @property
    def first_difference(self) -> int | None:
        """The place of the first token that differs, or None if none does."""
        first, second = self.first.reply, self.second.reply
        same_model = first.setup and second.setup and first.setup.model == second.setup.model
        by_id = same_model or not (first.logprobs and second.logprobs)  # Two models' ids need not mean the same.
        left, right = (
            [*reply.token_ids] if by_id else [logprobs.text for logprobs in reply.logprobs] for reply in (first, second)
        )
        differing = (index for index, pair in enumerate(zip(left, right, strict=False)) if pair[0] != pair[1])
        return next(differing, None if len(left) == len(right) else min(len(left), len(right)))

    def logprobs_at_first_difference(self, side: Side) -> TokenLogprobs | None:
        index = self.first_difference
        return side.reply.logprobs[index] if index is not None and index < len(side.reply.logprobs) else None


async def compare(session: Session, given: Values) -> Comparison:
    """Answer the last message as things are, then with the `given` settings. Follow this with `keep`."""
    prompt = next((message for message in reversed(session.conversation.branch) if message.role == "user"), None)
    if prompt is None:
        raise BadInput("There is no message to compare replies to.", "Send one first.")
    if "system" in given:
        raise BadInput("The system prompt belongs to the chat, not to a set-up.", "Use /system, then regenerate.")
    before, changes = session.settings, session.controller.with_implied(given)
    if before.values == before.changed(changes).values:
        raise BadInput("Those are the settings in force, so both sides would be the same.", "Give another value.")
    shared_seed = secrets.randbelow(2**32)  # So that chance is not among the differences.
    conversation, count = session.conversation, len(session.conversation.messages)

    async def answer(values: Values) -> Side:
        nonlocal count
        seed = session.settings.sampling.seed
        if session.conversation is conversation and len(conversation.messages) == count:  # The user has not moved on.
            message = session.tree.request_reply(
                prompt.id, overrides={"seed": shared_seed if seed is None else seed, "logprobs": MAX_ALTERNATIVES}
            )
            reply = await session.replies.wait_for(message)
            count += max(len(reply.beams), 1)
            if reply.finish_reason != "cancelled":
                return Side(_label(session.settings, reply, given), values, message, reply)
        raise Failure("The comparison was stopped.")

    session.replies.cancel()
    first = await answer(before.values_to_undo(changes))
    await session.change(changes)
    try:
        return Comparison(first, await answer(changes))
    except Failure:
        await session.change(first.values)
        raise


async def keep(session: Session, side: Side) -> None:
    """Go on from this side's reply, with its set-up."""
    session.conversation.show(side.message)
    session.observer.branch_changed()
    await session.change(side.values)
    session.conversation.chat.model = session.settings.engine.model or ""
    session.conversation.save()


def _label(settings: Settings, reply: Reply, given: Values) -> str:
    values = settings.values | {"adapter": (reply.setup and reply.setup.adapter) or "off"}  # It may be the model.
    shown = ((name, values.get(name.replace("-", "_"), "default")) for name in given)
    return " ".join(f"{name}={str(value).rpartition('/')[2]}" for name, value in shown)
