"""The process that `tpuchat worker` starts for each group: it waits for rank 0's host, then runs this host's ranks."""

import os
import socket
import sys
import time
from contextlib import suppress

import msgspec

from tpuchat import exits, logs
from tpuchat.engine import environment
from tpuchat.engine.failures import describe
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem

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


def _serve(args: AgentArgs) -> Problem | None:
    """Take part in one launch. Return what went wrong on this host, or None if the group ended elsewhere."""
    deadline = time.monotonic() + args.wait_s
    while not _is_open(args):
        if time.monotonic() > deadline:
            os._exit(NO_RENDEZVOUS)
        time.sleep(_POLL_SECONDS)
    environment.prepare(EngineOptions())
    from torch.distributed import DistError

    from tpuchat.engine.backends.registry import backend_for
    from tpuchat.engine.distributed import launcher
    from tpuchat.engine.distributed.rendezvous import WorkerRendezvous
    from tpuchat.engine.loading import weights

    with suppress(DistError):  # The first host has gone.
        rendezvous = WorkerRendezvous(args.first_host, args.port, args.index)
        spec = rendezvous.wait_for_spec()
        try:
            _require_trust(spec.options, args)
            backend_for(spec.hardware).reserve(spec.local_ranks, rendezvous.note)
            weights.prepare_host(spec.load_plan(), rendezvous.note)
        except Exception as error:
            problem = describe(error, "The worker")
            rendezvous.report_failure(problem)
            return problem
        rendezvous.wait_for_start()
        return launcher.run_agent(spec, args.index)
    return None


def _require_trust(options: EngineOptions, args: AgentArgs) -> None:
    if (options.trust_remote_code or options.kernels) and not args.trust_remote_code:
        fix = "If you trust it, start this worker with --trust-remote-code."
        raise Failure(f"{args.first_host} asks to run code from the Hub with {options.model}.", fix)


def main() -> None:
    logs.start_logging("worker")
    exits.forget_reason()
    try:
        problem = _serve(msgspec.json.decode(sys.argv.pop(), type=AgentArgs))
    except Exception as error:
        problem = describe(error, "The worker")
    if problem:
        exits.write_reason(problem)
    os._exit(1 if problem else 0)


if __name__ == "__main__":
    main()
