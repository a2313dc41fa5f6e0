"""The process that `tpuchat worker` starts for each group: it waits for rank 0's host, then runs this host's ranks."""

import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import msgspec

from tpuchat.client.process import write_exit_reason
from tpuchat.engine import environment
from tpuchat.engine.failures import describe
from tpuchat.errors import Failure
from tpuchat.protocol import wire
from tpuchat.protocol.options import EngineOptions

NO_RENDEZVOUS = 3  # The exit status when no chat opened the rendezvous in time.
_POLL_SECONDS = 0.3


class AgentArgs(msgspec.Struct, frozen=True):
    """What `tpuchat worker` passes to this process."""

    first_host: str
    port: int
    index: int
    wait_s: float
    trust_remote_code: bool


def _is_open(args: AgentArgs) -> bool:
    try:
        socket.create_connection((args.first_host, args.port), timeout=5).close()
    except OSError:
        return False
    return True


def _serve(args: AgentArgs) -> None:
    deadline = time.monotonic() + args.wait_s
    while not _is_open(args):
        if time.monotonic() > deadline:
            os._exit(NO_RENDEZVOUS)
        time.sleep(_POLL_SECONDS)
    environment.prepare(EngineOptions())
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from tpuchat.engine.distributed import launcher
    from tpuchat.engine.loading import load_plan, weights

    store: Any = TCPStore(args.first_host, args.port, timeout=timedelta(seconds=20))
    if (theirs := store.get(launcher.VERSION_KEY).decode()) != wire.VERSION:
        raise Failure(
            f"{args.first_host} runs tpuchat {theirs}, and this is {wire.VERSION}.", "Install the same on all."
        )
    store.set(launcher.joined_key(args.index), socket.gethostname())
    while not store.check([launcher.LAUNCH_SPEC_KEY]):
        time.sleep(_POLL_SECONDS)
    spec = msgspec.json.decode(store.get(launcher.LAUNCH_SPEC_KEY), type=launcher.LaunchSpec)
    if (spec.options.trust_remote_code or spec.options.kernels) and not args.trust_remote_code:
        fix = "If you trust it, start this worker with --trust-remote-code."
        raise Failure(f"{args.first_host} asks to run code from the Hub with {spec.options.model}.", fix)
    weights.prepare_host(load_plan.prepare(spec.pinned, spec.hardware), lambda _: None)
    write_exit_reason(launcher.run_agent(spec, args.index))


def main() -> None:
    environment.start_logging()
    try:
        _serve(msgspec.json.decode(sys.argv.pop(), type=AgentArgs))
    except Exception as error:
        write_exit_reason(describe(error, "The worker"))
        os._exit(1 if isinstance(error, Failure) else 0)
    os._exit(0)


if __name__ == "__main__":
    main()
