"""Running one of tpuchat's own commands for its JSON. This is how the app gets work done that needs torch."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from tpuchat.client.process import exit_problem
from tpuchat.errors import Failure

_Result = TypeVar("_Result")
_ERROR = "Error: "


async def run(
    command: Sequence[str], operand: str | None, kind: type[_Result], on_note: Callable[[str], None] = lambda _: None
) -> _Result:
    """Cancelling it ends the command."""
    arguments = [*command, "--json", *(["--", operand] if operand else [])]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "tpuchat", *arguments, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
    )
    assert child.stdout
    try:
        result, said = await asyncio.gather(child.stdout.read(), _relay(child, on_note))
        status = await child.wait()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if result:
        return await asyncio.to_thread(msgspec.json.decode, result, type=kind)
    if _ERROR in said:
        raise Failure(said.partition(_ERROR)[2])
    raise Failure.of(exit_problem(f"`tpuchat {command[0]}`", status))


async def _relay(child: asyncio.subprocess.Process, on_note: Callable[[str], None]) -> str:
    assert child.stderr
    said = ""
    async for line in child.stderr:
        said += (text := line.decode(errors="replace"))
        if _ERROR not in said:
            on_note(text.strip())
    return said.strip()
