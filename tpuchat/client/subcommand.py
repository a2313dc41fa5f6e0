"""Runs a tpuchat command in a subprocess and parses its JSON. The app uses this for work that needs torch."""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from tpuchat import exits
from tpuchat.errors import JSON_ERRORS_VARIABLE, Failure
from tpuchat.protocol.records import Problem

_Result = TypeVar("_Result")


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
        *(sys.executable, "-P", "-m", "tpuchat", *arguments),
        env=os.environ | {JSON_ERRORS_VARIABLE: "1"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
    )
    assert child.stdout
    try:
        result, problem = await asyncio.gather(child.stdout.read(), _relay_stderr(child, on_note))
        status = await child.wait()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if result:
        return await asyncio.to_thread(msgspec.json.decode, result, type=result_type)
    raise Failure.of(problem or exits.explain(f"`tpuchat {command[0]}`", status))


async def _relay_stderr(child: asyncio.subprocess.Process, on_note: Callable[[str], None]) -> Problem | None:
    """Pass each line of stderr to `on_note`, except for the problem that the command reports, which is returned."""
    assert child.stderr
    problem = None
    async for line in child.stderr:
        try:
            problem = msgspec.json.decode(line, type=Problem)
        except msgspec.DecodeError:
            on_note(line.decode(errors="replace").strip())
    return problem
