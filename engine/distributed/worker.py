"""The main function of one rank. torchrun starts this module once for each rank of a group."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from tpuchat.client.process import write_exit_reason
from tpuchat.engine import environment
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.core import EngineCore
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.heartbeat import TORCHRUN_REPORT_SECONDS, HeartbeatMonitor, HeartbeatSender, RankStatus
from tpuchat.engine.distributed.launcher import LAUNCH_SPEC_VARIABLE, LaunchSpec, die_with_parent
from tpuchat.engine.failures import describe, is_lost_peer
from tpuchat.engine.loaded_model import LoadedModel
from tpuchat.engine.loading.load_plan import LoadPlan, prepare
from tpuchat.engine.server.server import Server
from tpuchat.engine.sharding.readback import local
from tpuchat.protocol.messages import StateEvent
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem


def run_driver(server: Server, load_plan: Callable[[], LoadPlan], backend: Backend, group: ControlGroup) -> NoReturn:
    """Run rank 0, which is also what an engine of one process runs."""
    status = RankStatus(group, backend)

    def emit(event: StateEvent) -> None:
        status.note(event)
        server.emit(event)

    monitor = HeartbeatMonitor(group, status, server.emit, fail=lambda problem: server.exit(problem, status=1))
    server.read_ranks = lambda: backend.with_duty_cycles(monitor.read())
    try:
        model = LoadedModel(load_plan(), backend, group, emit)
        _warm_up(model, server.options, status)
        EngineCore(model, emit).run_driver(server)
    except Exception as error:
        server.exit(_blame(error, group), status=1)


def _run_worker(
    options: EngineOptions, load_plan: Callable[[], LoadPlan], backend: Backend, group: ControlGroup
) -> NoReturn:
    """Run any rank but 0."""
    status = RankStatus(group, backend)
    sender = HeartbeatSender(group, status)
    try:
        model = LoadedModel(load_plan(), backend, group, sender.emit)
        _warm_up(model, options, status)
        EngineCore(model, sender.emit).run_worker()
    except Exception as error:
        problem = _blame(error, group)
        write_exit_reason(problem)
        sender.send([], problem)
    finally:
        os._exit(1)  # A normal exit would hang in a barrier, where torchrun would not notice it.


def _warm_up(model: LoadedModel, options: EngineOptions, status: RankStatus) -> None:
    """Warm the model up, and keep this rank's figures for its memory up to date."""
    status.weight_bytes = sum(local(weight).nbytes for weight in model.module.parameters())
    model.warm_up(options)
    status.cache_bytes = model.warmup.runner.cache.bytes if model.warmup.runner else None


def _blame(error: Exception, group: ControlGroup) -> Problem:
    """Describe a fatal error, with the rank that met it."""
    if group.size == 1:
        return describe(error, "The engine")
    if is_lost_peer(error):  # Another rank died, so give its own report time to arrive first.
        time.sleep(2 * TORCHRUN_REPORT_SECONDS)
    problem = describe(error, f"Rank {group.rank}")
    return (
        problem if problem.cause.startswith("Rank") else replace(problem, cause=f"Rank {group.rank}: {problem.cause}")
    )


def main() -> None:
    environment.start_logging()
    die_with_parent()
    spec = msgspec.json.decode(os.environ[LAUNCH_SPEC_VARIABLE], type=LaunchSpec)
    backend, load_plan = backend_for(spec.hardware), partial(prepare, spec.pinned, spec.hardware)
    try:
        group = backend.join_group()
    except Exception as error:
        write_exit_reason(describe(error, f"Rank {os.environ['RANK']}"))
        os._exit(1)
    if not group.is_rank_zero:
        _run_worker(spec.options, load_plan, backend, group)
    server = Server(spec.options)
    server.device = spec.hardware.device
    server.listen()
    run_driver(server, load_plan, backend, group)


if __name__ == "__main__":
    main()
