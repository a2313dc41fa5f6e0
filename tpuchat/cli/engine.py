"""`tpuchat engine` shows and stops the background engine."""

import asyncio

import click

from tpuchat.cli import output
from tpuchat.client import process
from tpuchat.client.connection import Unusable, connect


@click.group("engine")
def command() -> None:
    """Manage the background engine."""


@command.command()
@output.json_flag
def status(as_json: bool) -> None:
    """Show whether the engine is running, and with which model."""
    fields = asyncio.run(_status())
    if as_json:
        output.print_json(fields)
    elif fields["running"]:
        output.print_table((name, value) for name, value in fields.items() if value is not None)
    else:
        output.report("No engine is running.")


@command.command()
@output.json_flag
def stop(as_json: bool) -> None:
    """Stop the engine, and wait until its chips are free."""
    stopped = asyncio.run(process.stop())
    if as_json:
        output.print_json({"stopped": stopped})
    else:
        output.report("The engine has stopped." if stopped else "No engine is running.")


async def _status() -> dict[str, object]:
    pid = process.running_pid()
    fields: dict[str, object] = {
        "running": pid is not None,
        "busy": False,
        "model": None,
        "device": None,
        "tp_size": None,
    }
    fields["pids"] = [pid] if pid else []
    try:
        connection = await connect(timeout_s=5)
    except Unusable as error:
        return fields | {"running": True, "problem": error.problem.cause}
    if connection is None:
        return fields
    connection.close()
    reported = connection.status
    return fields | {
        "running": True,
        "busy": reported.busy,
        "model": reported.options.model,
        "device": reported.device,
        "pids": reported.pids,
        "tp_size": len(reported.pids) if reported.ready else None,
        "ready": reported.ready,
        "clients": reported.clients,
    }
