"""Replies that are no part of any chat, for files of prompts and the Python API."""

from msgspec.structs import replace

from tpuchat.config.settings import Settings
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.records import Problem, Reply, Turn
from tpuchat.session.requests import check_message, request_with
from tpuchat.session.session import Session

Outcome = Reply | Problem


def one_off_request(settings: Settings, turns: list[Turn]) -> Generate:
    """Return a request for a reply that is no part of any chat. It is not saved, and messages in a chat go first.

    The system prompt comes from this run's settings, or else from `turns`, or else from the config file.
    """
    for turn in turns:
        check_message(turn.content)
    has_its_own = turns[0].role == "system"
    system = settings.chosen.get("system", turns[0].content if has_its_own else settings.preferences.system)
    turns = ([Turn("system", system)] if system else []) + (turns[1:] if has_its_own else turns)
    return replace(request_with(settings), turns=turns, background=True)


async def answer(session: Session, turns: list[Turn], settings: Settings) -> Outcome:
    """Return the reply, or why this prompt was refused. Raise Failure if the engine is gone."""
    try:
        return await session.client.generate(one_off_request(settings, turns))
    except Failure as failure:
        if session.engine.problem or not session.client.is_attached:  # The other prompts would only fail too.
            raise Failure.of(session.engine.problem or failure.problem) from failure
        return failure.problem
