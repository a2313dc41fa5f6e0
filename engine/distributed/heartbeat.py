"""Heartbeats: each rank reports its state to rank 0 every second, and rank 0 marks those that are frozen or stalled."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from tpuchat.client.process import CpuActivity
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.server.server import TICK_SECONDS
from tpuchat.protocol.messages import Compiled, Compiling, Progress, StateEvent
from tpuchat.protocol.records import Compile, Problem, RankReading

SILENT_SECONDS = 10
STALLED_SECONDS = 60
TORCHRUN_REPORT_SECONDS = 2  # We wait this long for torchrun, which knows how a rank of this host died.


class Heartbeat(msgspec.Struct):
    """What a rank sends to rank 0."""

    reading: RankReading
    compiles: list[Compile] = []
    problem: Problem | None = None


class RankStatus:
    """What this rank is doing, kept up to date from its own events."""

    def __init__(self, group: ControlGroup, backend: Backend) -> None:
        self.weight_bytes: int | None = None
        self.cache_bytes: int | None = None
        self._group, self._backend = group, backend
        self._activity = "Starting"
        self._compiling = False

    def note(self, event: StateEvent) -> None:
        if isinstance(event, Progress):
            self._activity = event.activity
        elif isinstance(event, Compiling | Compiled):
            self._compiling = isinstance(event, Compiling)

    def read(self) -> RankReading:
        used, total = self._backend.memory()
        return RankReading(
            rank=self._group.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            state="compiling" if self._compiling else self._activity.lower() or "idle",
            compiling=self._compiling,
            steps=self._group.steps,
            weight_bytes=self.weight_bytes,
            cache_bytes=self.cache_bytes,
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
                time.sleep(TICK_SECONDS)
        time.sleep(TORCHRUN_REPORT_SECONDS)
        os._exit(1)  # Rank 0 is gone, and this rank may be deep in a collective that will never return.


@dataclass
class LastHeard:
    """The latest reading of a rank, and when it came."""

    reading: RankReading
    at: float
    cpu: CpuActivity | None = None  # Only for a rank of this host.


def diagnose(ranks: list[LastHeard], now: float, stalled_for: float) -> list[RankReading]:
    """Mark the ranks that are frozen or stalled. A silent one that uses CPU, or is compiling, is only busy."""
    slowest = min(heard.reading.steps for heard in ranks)
    working = all(heard.reading.state == "writing" for heard in ranks)
    readings = []
    for heard in ranks:
        reading, silence = heard.reading, now - heard.at
        is_busy = heard.cpu.is_active() if heard.cpu else reading.compiling
        if silence > SILENT_SECONDS and not is_busy:
            reading = replace(reading, state="frozen", trouble=f"has been silent for {silence:.0f} s")
        elif working and stalled_for > STALLED_SECONDS and reading.steps == slowest:
            reading = replace(reading, state="stalled", trouble=f"has finished no step for {stalled_for:.0f} s")
        readings.append(reading)
    return readings


class HeartbeatMonitor:
    """Receives the heartbeats on rank 0, and calls `fail` when a rank reports a fatal problem or goes away."""

    def __init__(
        self,
        group: ControlGroup,
        status: RankStatus,
        emit: Callable[[StateEvent], None],
        fail: Callable[[Problem], None],
    ) -> None:
        self._group, self._status, self._emit, self._fail = group, status, emit, fail
        self._heard: dict[int, LastHeard] = {}
        self._steps, self._stepped_at = 0, time.monotonic()
        for rank in range(1, group.size):
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def read(self) -> list[RankReading]:
        now, own = time.monotonic(), self._status.read()
        if own.steps != self._steps or own.state != "writing":
            self._steps, self._stepped_at = own.steps, now
        others = [self._heard[rank] for rank in sorted(self._heard)]
        return diagnose([LastHeard(own, now), *others], now, now - self._stepped_at)

    def _listen(self, rank: int) -> None:
        host, cpu = "its host", None
        with suppress(RuntimeError):
            while True:
                heartbeat = msgspec.msgpack.decode(self._group.receive_heartbeat(rank), type=Heartbeat)
                host = heartbeat.reading.host
                if cpu is None and host == socket.gethostname():
                    cpu = CpuActivity(heartbeat.reading.pid)
                self._heard[rank] = LastHeard(heartbeat.reading, time.monotonic(), cpu)
                for compile in heartbeat.compiles:
                    self._emit(Compiled(compile))
                if heartbeat.problem:
                    self._fail(heartbeat.problem)
        time.sleep(TORCHRUN_REPORT_SECONDS)
        self._fail(Problem(f"Rank {rank} on {host} went away and gave no reason.", "Look at `tpuchat worker` there."))
