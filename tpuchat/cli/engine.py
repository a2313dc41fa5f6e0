"""`tpuchat engine` shows and stops the background engine."""

import asyncio

import click

from tpuchat import exits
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
        output.print_table((name, _as_text(value)) for name, value in fields.items() if value is not None)
    elif fields["problem"]:
        output.report(f"No engine is running. The last one failed: {fields['problem']}")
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


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


async def _status() -> dict[str, object]:
    fields: dict[str, object] = {
        "running": process.running_pid() is not None,
        "busy": False,
        "model": None,
        "device": None,
        "tp_size": None,
        "pids": [],
        "problem": None,
    }
    try:
        connection = await connect(timeout_s=5)
    except Unusable as error:
        return fields | {"running": True, "problem": error.problem.cause}
    if connection is None:
        crash = None if fields["running"] else exits.read_reason()
        return fields | {"problem": crash.cause if crash else None}
    connection.close()
    reported = connection.status
    fields |= {"running": reported.running, "pids": reported.pids, "busy": reported.busy, "clients": reported.clients}
    if reported.running:
        fields |= {
            "model": reported.options.model if reported.options else None,
            "device": reported.device,
            "tp_size": len(reported.pids) if reported.ready else None,
            "ready": reported.ready,
            "activity": reported.activity or "Idle",
            "warm_up": reported.warm_up or None,
        }
    return fields | {"problem": reported.problem.cause if reported.problem else None}
