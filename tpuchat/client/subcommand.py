"""Runs a tpuchat command in a subprocess and parses its JSON. The app uses this for work that needs torch."""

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
    command: Sequence[str],
    operand: str | None,
    result_type: type[_Result],
    on_note: Callable[[str], None] = lambda _: None,
) -> _Result:
    """Run `tpuchat COMMAND --json -- OPERAND`, and return its output as `result_type`.

    `on_note` receives each line of progress. Cancelling this coroutine kills the subprocess.
    """
    arguments = [*command, "--json", *(["--", operand] if operand else [])]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "tpuchat", *arguments, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
    )
    assert child.stdout
    try:
        result, stderr = await asyncio.gather(child.stdout.read(), _relay_stderr(child, on_note))
        status = await child.wait()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if result:
        return await asyncio.to_thread(msgspec.json.decode, result, type=result_type)
    if _ERROR in stderr:
        raise Failure(stderr.partition(_ERROR)[2])
    raise Failure.of(exit_problem(f"`tpuchat {command[0]}`", status))


async def _relay_stderr(child: asyncio.subprocess.Process, on_note: Callable[[str], None]) -> str:
    """Pass each line of stderr to `on_note` until an error message begins, and return all of stderr."""
    assert child.stderr
    stderr = ""
    async for line in child.stderr:
        text = line.decode(errors="replace")
        stderr += text
        if _ERROR not in stderr:
            on_note(text.strip())
    return stderr.strip()
