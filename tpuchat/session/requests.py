"""Builds the request for a reply from the settings, for a chat and for a prompt that stands alone."""

import secrets
import time

from msgspec.structs import replace

from tpuchat.config.settings import Settings
from tpuchat.errors import BadInput
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS
from tpuchat.protocol.records import Turn


def request_with(settings: Settings) -> Generate:
    """Return a request that has these settings, and no turns yet."""
    preferences = settings.preferences
    return Generate(
        id=secrets.token_hex(8),
        turns=[],
        sent_at=time.time(),
        sampling=settings.sampling,
        raw=preferences.raw,
        templating=settings.templating,
        template_source=settings.read_template(),
        schema_json=settings.read_schema(),
        logprobs=preferences.logprobs,
        watermark_keys=preferences.watermark_keys,
    )


def one_off_request(settings: Settings, turns: list[Turn]) -> Generate:
    """Return a request for a reply that is no part of any chat. It is not saved, and messages in a chat go first.

    A system prompt that was given in this run outranks the one in `turns`, and that outranks the config file's.
    """
    for turn in turns:
        check_message(turn.content)
    has_its_own = turns[0].role == "system"
    system = settings.chosen.get("system", turns[0].content if has_its_own else settings.preferences.system)
    turns = ([Turn("system", system)] if system else []) + (turns[1:] if has_its_own else turns)
    return replace(request_with(settings), turns=turns, background=True)


def check_message(text: str) -> None:
    """Raise BadInput if `text` is too long or cannot be encoded as UTF-8."""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        cause = f"The message has {len(text):,} characters, and the limit is {MAX_MESSAGE_CHARACTERS:,}."
        raise BadInput(cause, "Send a part of it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInput("The message holds bytes that are not UTF-8.", "Convert it, as with iconv.") from error
