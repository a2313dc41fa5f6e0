"""What the commands that look inside the model on one prompt have in common."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from tpuchat.cli import arguments, flags, inputs, output
from tpuchat.cli.running import Reporter, with_engine
from tpuchat.errors import BadInput
from tpuchat.protocol.queries import Encoded
from tpuchat.session import internals
from tpuchat.session.session import Session

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Found = TypeVar("_Found")


def prompt_and_model(command: _Command) -> _Command:
    command = flags.for_settings(*flags.ENGINE, *flags.SLICE, *flags.TEMPLATING, "system", "raw")(command)
    command = flags.keep_flag(output.json_flag(command))
    command = flags.model_flag(command)
    return click.argument("prompt", required=False)(command)


def measure_prompt(
    prompt: str | None, options: dict[str, Any], keep: bool, measure: Callable[[Session, list[int]], Awaitable[_Found]]
) -> tuple[Encoded, _Found, list[str]]:
    """Load the model, and measure it on the prompt as `ask` would send it. Returns the notices last."""
    settings, text = flags.to_settings(options), inputs.with_piped_input(prompt and arguments.utf8(prompt))
    if not text.strip():
        raise BadInput("There is no prompt.", "Give one as an argument, or pipe one in.")

    async def work(session: Session, reporter: Reporter) -> tuple[Encoded, _Found, list[str]]:
        await session.controller.use(session.settings)
        encoded = await internals.encode_prompt(session, internals.as_first_message(session, text))
        for notice in encoded.notices:
            reporter.notice(notice)
        return encoded, await measure(session, encoded.ids), reporter.notices

    return with_engine(settings, keep, work)
