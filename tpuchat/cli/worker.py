"""`tpuchat worker` runs this host's ranks for a chat on the first host of a pod slice."""

import os
import socket
import subprocess
from contextlib import suppress

import click
import msgspec
import psutil

from tpuchat import chips, exits, logs, paths
from tpuchat.cli import output
from tpuchat.client import process
from tpuchat.engine.distributed.host_agent import NO_RENDEZVOUS, AgentArgs
from tpuchat.errors import BadInput, Failure

_RELAUNCH_SECONDS = 45


@click.command("worker")
@click.option("--hosts", envvar="TPU_WORKER_HOSTNAMES", help="The slice's hosts, comma-separated, chat host first")
@click.option("--index", type=int, envvar="TPU_WORKER_ID", help="This host's index in that list, from 0")
@click.option("--port", type=click.IntRange(1, 65535), default=29500, show_default=True, help="The rendezvous port")
@click.option("--wait", type=click.FloatRange(0), default=3600, show_default=True, help="Seconds to wait for the chat")
@click.option("--trust-remote-code", is_flag=True, help="Let the chat's host make this one run code from the Hub")
def command(hosts: str | None, index: int | None, port: int, wait: float, trust_remote_code: bool) -> None:
    """Join a group from another host of a slice. The model and settings come from the chat's host."""
    names = chips.split_hosts(hosts or "")
    if len(names) < 2:
        raise BadInput("A slice needs at least two hosts.", "Give --hosts A,B or set TPU_WORKER_HOSTNAMES.")
    index = _own_index(names) if index is None else index
    if not 0 <= index < len(names):
        raise BadInput(f"There is no host {index} in a list of {len(names)}.", f"Give --index 1 to {len(names) - 1}.")
    if index == 0:  # This is not an error, so that one command can be sent to every host of a slice.
        output.note("This is the slice's first host, which runs the chat and needs no worker.")
        return
    output.note(f"Waiting for the chat on {names[0]}:{port}, as host {index} of {len(names)}.")
    if not _serve(AgentArgs(names[0], port, index, wait, trust_remote_code)):
        raise Failure(
            f"No chat opened {names[0]}:{port} within {wait:g} s.", "Start tpuchat there, and check the port."
        )
    # A change of plan or model relaunches the group, so wait a while for the next launch.
    while _serve(AgentArgs(names[0], port, index, min(wait, _RELAUNCH_SECONDS), trust_remote_code)):
        pass


def _serve(args: AgentArgs) -> bool:
    """Run this host's agent for one launch of the group. Return False if no chat appeared in time."""
    agent = process.spawn(process.HOST_AGENT_MODULE, msgspec.json.encode(args).decode())
    if agent is None:
        raise Failure("An engine or a worker is already running on this host.", "End it with `tpuchat engine stop`.")
    log_start = paths.log_file().stat().st_size
    try:
        status = agent.wait()
    finally:
        with suppress(subprocess.TimeoutExpired):
            agent.kill()
            agent.wait(5)
    if status == NO_RENDEZVOUS:
        return False
    if status:
        problem = exits.read_reason() or exits.explain("The worker", status)
        raise Failure.of(exits.with_fatal_line(problem, logs.tail(paths.log_file(), 200, log_start)))
    output.note(f"The group has ended. Waiting {min(args.wait_s, _RELAUNCH_SECONDS):g} s in case it starts again.")
    return True


def _own_index(names: list[str]) -> int:
    """Find this host in the list of hosts, by its IP address or its name."""
    addresses = {address.address for interface in psutil.net_if_addrs().values() for address in interface}
    own_names = {socket.gethostname(), os.environ.get("HOSTNAME", "")}
    matches = [index for index, name in enumerate(names) if name in addresses or name.partition(".")[0] in own_names]
    if len(matches) != 1:
        raise BadInput("Cannot tell which of the hosts this is.", "Give --index, or set TPU_WORKER_ID.")
    return matches[0]
