"""The sides of a comparison: other models or settings, which the engine takes on one after the other."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from tpuchat.config import fields
from tpuchat.config.settings import Settings, Values
from tpuchat.errors import BadInput, Failure
from tpuchat.session.session import Session


def parse_side(words: Iterable[str]) -> Values:
    """Read words such as `dtype=float32` as settings. A word with no setting's name is the model."""
    values: Values = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or "/" in name or os.path.exists(word):  # Trainers name folders such as `epoch=3`.
            name, value = "model", word
        name = fields.find(name).name
        if not value.strip():
            raise BadInput(f"The other side's {name} is empty.", "Give a model, or a setting such as dtype=float32.")
        if name in values:
            raise BadInput(f"The other side has both {values[name]} and {value} as its {name}.", "Give one of them.")
        values[name] = "" if (name, value) == ("system", "off") else value
    return values


async def other_side(session: Session, given: Values, may_be_current: bool = False) -> Settings:
    """Return the session's settings with the `given` ones. Raise BadInput now for a name that cannot be loaded."""
    from tpuchat.catalog.locate import locate  # Importing it here keeps it from delaying the app's first paint.

    model, revision = session.settings.engine.model, session.settings.engine.revision
    swaps_the_adapter = "adapter" in given and "model" not in given and not session.engine.loaded
    if swaps_the_adapter and model and (await asyncio.to_thread(locate, model, revision)).is_adapter:
        await session.controller.use(session.settings)  # Only the engine finds the base of an adapter.
    settings = session.settings.changed(session.controller.with_implied(given))
    if settings.values == session.settings.values and not may_be_current:
        raise BadInput("Those are the current settings, so both sides would be the same.", "Give another value.")
    settings.check_files()
    if "model" in given and settings.engine.model:
        await asyncio.to_thread(locate, settings.engine.model, settings.engine.revision)
    if "adapter" in given and settings.engine.adapter:
        await asyncio.to_thread(locate, settings.engine.adapter)
    return settings


@asynccontextmanager
async def returning_to_settings(session: Session) -> AsyncIterator[None]:
    """Load the current settings again after work that uses others, even if it fails or is cancelled."""
    settings = session.settings
    try:
        yield
    finally:
        if session.settings is not settings:
            await asyncio.shield(_return_to(session, settings))


async def _return_to(session: Session, settings: Settings) -> None:
    try:
        await session.controller.use(settings)
    except Failure as failure:  # The work's own result or error matters more.
        session.observer.notice(f"The previous settings could not be loaded again. {failure.problem.cause}")
