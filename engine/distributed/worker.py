"""The main function of one rank."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from tpuchat import exits
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.core import EngineCore
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.heartbeat import TORCHRUN_REPORT_SECONDS, HeartbeatRelay, HeartbeatSender, RankStatus
from tpuchat.engine.distributed.launcher import LAUNCH_SPEC_VARIABLE, LaunchSpec
from tpuchat.engine.failures import LOST_PEER_STATUS, describe, is_lost_peer
from tpuchat.engine.front_link import FrontLink
from tpuchat.engine.loaded_model import LoadedModel
from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.protocol.messages import StateEvent
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem


def run_driver(
    front: FrontLink, options: EngineOptions, load_plan: Callable[[], LoadPlan], backend: Backend, group: ControlGroup
) -> NoReturn:
    """Run rank 0, which is also what the launcher does if there is only one rank."""
    status = RankStatus(group, backend)

    def emit(event: StateEvent) -> None:
        status.note(event)
        front.send(event)

    HeartbeatRelay(group, status, backend, front)
    try:
        model = LoadedModel(load_plan(), backend, group, emit, status.memory)
        model.warm_up(options)
        EngineCore(model, emit).run_driver(front)
    except Exception as error:
        front.exit(_blame(error, group))


def _run_worker(spec: LaunchSpec, backend: Backend, group: ControlGroup) -> NoReturn:
    """Run any rank but 0."""
    status = RankStatus(group, backend)
    sender = HeartbeatSender(group, status)
    try:
        model = LoadedModel(spec.load_plan(), backend, group, sender.emit, status.memory)
        model.warm_up(spec.options)
        EngineCore(model, sender.emit).run_worker()
    except Exception as error:
        problem = _blame(error, group)
        if not is_lost_peer(error):
            exits.write_reason(problem)
        with suppress(RuntimeError):
            sender.send([], problem)
        _exit_after(error)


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


def _exit_after(error: Exception) -> NoReturn:
    """Exit immediately. A normal exit would hang in a barrier, where torchrun would not notice it."""
    os._exit(LOST_PEER_STATUS if is_lost_peer(error) else 1)


def main() -> None:
    """Run the rank that torchrun has started this process for."""
    spec = msgspec.json.decode(os.environ[LAUNCH_SPEC_VARIABLE], type=LaunchSpec)
    backend = backend_for(spec.hardware)
    try:
        group = backend.join_group()
    except Exception as error:
        problem = describe(error, f"Rank {os.environ['RANK']}")
        if not is_lost_peer(error):
            exits.write_reason(problem)
        _exit_after(error)
    if group.is_rank_zero:
        run_driver(FrontLink(), spec.options, spec.load_plan, backend, group)
    _run_worker(spec, backend, group)
