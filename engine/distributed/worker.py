"""One member of a group, and the module that torchrun starts for each."""

import os
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from tpuchat.client.process import write_exit_reason
from tpuchat.engine import environment
from tpuchat.engine.backends.base import POLICIES
from tpuchat.engine.backends.detect import start_failure
from tpuchat.engine.backends.tpu import duty_cycle
from tpuchat.engine.core import Leader
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.heartbeat import TORCHRUN_REPORT_SECONDS, HeartbeatMonitor, HeartbeatSender, RankStatus
from tpuchat.engine.distributed.launcher import LAUNCH_SPEC_VARIABLE, LaunchSpec, die_with_parent
from tpuchat.engine.failures import describe, is_lost_peer
from tpuchat.engine.loaded_model import Rank
from tpuchat.engine.loading import load_plan
from tpuchat.engine.server.server import Server
from tpuchat.protocol.messages import StateEvent
from tpuchat.protocol.records import Problem


def lead(server: Server, group: ControlGroup, prepare: Callable[[], load_plan.LoadPlan]) -> NoReturn:
    status = RankStatus(group)

    def emit(event: StateEvent) -> None:
        status.note(event)
        server.emit(event)

    watch = HeartbeatMonitor(group, status, server.emit, lambda problem: server.exit(problem, status=1))
    duty_cycles = duty_cycle.for_this_host() if server.device == "tpu" else duty_cycle.DutyCycles(None)
    server.read_ranks = lambda: duty_cycles.add_to(watch.read())
    try:
        Leader(Rank(prepare(), group, status, emit), server).serve()
    except Exception as error:
        server.exit(_blame(error, group), status=1)


def follow(group: ControlGroup, prepare: Callable[[], load_plan.LoadPlan]) -> NoReturn:
    status = RankStatus(group)
    reporter = HeartbeatSender(group, status)
    try:
        Rank(prepare(), group, status, reporter.emit).follow()
    except Exception as error:
        problem = _blame(error, group)
        write_exit_reason(problem)
        reporter.send([], problem)
    finally:
        os._exit(1)  # Unwinding would hang in an exit barrier, unnoticed by torchrun.


def _blame(error: Exception, group: ControlGroup) -> Problem:
    if group.size == 1:
        return describe(error, "The engine")
    if is_lost_peer(error):
        time.sleep(2 * TORCHRUN_REPORT_SECONDS)
    problem = describe(error, f"Rank {group.rank}")
    return (
        problem if problem.cause.startswith("Rank") else replace(problem, cause=f"Rank {group.rank}: {problem.cause}")
    )


def main() -> None:
    environment.start_logging()
    die_with_parent()
    spec = msgspec.json.decode(os.environ[LAUNCH_SPEC_VARIABLE], type=LaunchSpec)
    try:
        group = ControlGroup.join(POLICIES[spec.hardware.device].collectives)
    except Exception as error:
        from_device = spec.hardware.device == "tpu" and not is_lost_peer(error)
        write_exit_reason(
            describe(start_failure("tpu", str(error)) if from_device else error, f"Rank {os.environ['RANK']}")
        )
        os._exit(1)

    def prepare() -> load_plan.LoadPlan:
        return load_plan.prepare(spec.pinned, spec.hardware)

    if not group.is_leader:
        follow(group, prepare)
    server = Server(spec.options)
    server.device = spec.hardware.device
    server.listen()
    lead(server, group, prepare)


if __name__ == "__main__":
    main()
