"""Answers one prompt of many, outside any chat."""

from tpuchat.config.settings import Settings
from tpuchat.errors import Failure
from tpuchat.protocol.records import Problem, Reply, Turn
from tpuchat.session.requests import one_off_request
from tpuchat.session.session import Session

Outcome = Reply | Problem


async def answer(session: Session, turns: list[Turn], settings: Settings) -> Outcome:
    """Return the reply, or why this prompt was refused. Raise Failure if the engine is gone."""
    try:
        return await session.client.generate(one_off_request(settings, turns))
    except Failure as failure:
        if session.engine.problem or not session.client.is_attached:  # The other prompts would only fail too.
            raise Failure.of(session.engine.problem or failure.problem) from failure
        return failure.problem
