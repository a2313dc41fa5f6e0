"""Heartbeats: each rank reports its state to rank 0 every second, and rank 0 passes them on to the front."""

import os
import socket
import threading
import time
from contextlib import suppress

import msgspec

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import LOST_PEER_STATUS, describe
from tpuchat.engine.front_link import FrontLink
from tpuchat.engine.loaded_model import MemoryUse
from tpuchat.protocol.messages import Compiled, Compiling, Heartbeats, Progress, StateEvent
from tpuchat.protocol.records import Compile, Problem, RankReading

TORCHRUN_REPORT_SECONDS = 2  # We wait this long for torchrun, which knows how a rank of this host died.
_BEAT_SECONDS = 1


class Heartbeat(msgspec.Struct):
    """What a rank sends to rank 0."""

    reading: RankReading
    compiles: list[Compile] = []
    problem: Problem | None = None


class RankStatus:
    """What this rank is doing, kept up to date from its own events."""

    def __init__(self, group: ControlGroup, backend: Backend) -> None:
        self.memory = MemoryUse()
        self._group, self._backend = group, backend
        self._activity = "Starting"
        self._compiling = False

    def note(self, event: StateEvent) -> None:
        if isinstance(event, Progress):
            self._activity = event.activity
        elif isinstance(event, Compiling | Compiled):
            self._compiling = isinstance(event, Compiling) and not event.background

    def read(self) -> RankReading:
        used, total = self._backend.memory()
        return RankReading(
            rank=self._group.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            state="compiling" if self._compiling else self._activity.lower() or "idle",
            compiling=self._compiling,
            steps=self._group.steps,
            weight_bytes=self.memory.weight_bytes,
            cache_bytes=self.memory.cache_bytes,
            used_bytes=used,
            total_bytes=total,
        )


class HeartbeatSender:
    """Sends the heartbeats of a rank other than 0, from a thread of its own."""

    def __init__(self, group: ControlGroup, status: RankStatus) -> None:
        self._group, self._status = group, status
        self._lock = threading.Lock()
        threading.Thread(target=self._beat, daemon=True).start()

    def emit(self, event: StateEvent) -> None:
        self._status.note(event)
        if isinstance(event, Compiling | Compiled):  # Send now, since a compile may hold the GIL for minutes.
            self.send([event.compile] if isinstance(event, Compiled) else [])

    def send(self, compiles: list[Compile], problem: Problem | None = None) -> None:
        with self._lock:
            self._group.send_heartbeat(msgspec.msgpack.encode(Heartbeat(self._status.read(), compiles, problem)))

    def _beat(self) -> None:
        with suppress(RuntimeError):
            while True:
                self.send([])
                time.sleep(_BEAT_SECONDS)
        time.sleep(TORCHRUN_REPORT_SECONDS)
        os._exit(LOST_PEER_STATUS)  # Rank 0 is gone, and this rank may be in a collective that will never return.


class HeartbeatRelay:
    """Runs on rank 0, which it ends when another rank reports a fatal problem or goes away."""

    def __init__(self, group: ControlGroup, status: RankStatus, backend: Backend, front: FrontLink) -> None:
        self._group, self._status, self._backend, self._front = group, status, backend, front
        self._unsent: dict[int, RankReading] = {}  # By rank.
        threading.Thread(target=self._beat, daemon=True).start()
        for rank in range(1, group.size):
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def _beat(self) -> None:
        try:
            while True:
                others = [self._unsent.pop(rank) for rank in list(self._unsent)]
                self._front.send(Heartbeats(self._backend.with_duty_cycles([self._status.read(), *others])))
                time.sleep(_BEAT_SECONDS)
        except Exception as error:
            self._front.exit(describe(error, "Reading the ranks' state"))

    def _listen(self, rank: int) -> None:
        host = "its host"
        with suppress(RuntimeError):
            while True:
                heartbeat = msgspec.msgpack.decode(self._group.receive_heartbeat(rank), type=Heartbeat)
                host, self._unsent[rank] = heartbeat.reading.host, heartbeat.reading
                for compile in heartbeat.compiles:
                    self._front.send(Compiled(compile))
                if heartbeat.problem:
                    self._front.exit(heartbeat.problem)
        time.sleep(TORCHRUN_REPORT_SECONDS)
        cause = f"Rank {rank} on {host} went away and gave no reason."
        self._front.exit(Problem(cause, "Look at `tpuchat worker` there."))
