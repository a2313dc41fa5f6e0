"""Builds the request for a reply from the settings, and checks the text of a message."""

import secrets
import time

from tpuchat.config.settings import Settings
from tpuchat.errors import BadInput
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS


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


def check_message(text: str) -> None:
    """Raise BadInput if `text` is too long or cannot be encoded as UTF-8."""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        cause = f"The message has {len(text):,} characters, and the limit is {MAX_MESSAGE_CHARACTERS:,}."
        raise BadInput(cause, "Send a part of it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInput("The message holds bytes that are not UTF-8.", "Convert it, as with iconv.") from error
