"""Each rank's readings, and rank 0's watch over the others."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import torch
from msgspec.structs import replace

from tpuchat.client.process import CpuActivity
from tpuchat.engine.backends import detect
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.server.server import TICK_SECONDS
from tpuchat.protocol.messages import Compiled, Compiling, Progress, StateEvent
from tpuchat.protocol.records import Compile, Problem, RankReading

SILENT_SECONDS = 10
STALLED_SECONDS = 60
TORCHRUN_REPORT_SECONDS = 2  # It sees how a rank of this host died, where we see only that it did.


class Report(msgspec.Struct):
    reading: RankReading
    compiles: list[Compile] = []
    problem: Problem | None = None


class RankStatus:
    """What this rank is doing, gathered from its own events."""

    def __init__(self, group: ControlGroup) -> None:
        self.device: torch.device | None = None
        self.weight_bytes: int | None = None
        self.cache_bytes: int | None = None
        self._group = group
        self._activity = "Starting"
        self._compiling = False

    def note(self, event: StateEvent) -> None:
        if isinstance(event, Progress):
            self._activity = event.activity
        elif isinstance(event, Compiling | Compiled):
            self._compiling = isinstance(event, Compiling)

    def read(self) -> RankReading:
        used, total = detect.memory(self.device) if self.device else (None, None)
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
    """A follower's line to rank 0."""

    def __init__(self, group: ControlGroup, status: RankStatus) -> None:
        self._group, self._status = group, status
        self._lock = threading.Lock()
        threading.Thread(target=self._beat, daemon=True).start()

    def emit(self, event: StateEvent) -> None:
        self._status.note(event)
        if isinstance(event, Compiling | Compiled):  # At once: a compile may hold the interpreter for minutes.
            self.send([event.compile] if isinstance(event, Compiled) else [])

    def send(self, compiles: list[Compile], problem: Problem | None = None) -> None:
        with self._lock:
            self._group.send_report(msgspec.msgpack.encode(Report(self._status.read(), compiles, problem)))

    def _beat(self) -> None:
        with suppress(RuntimeError):
            while True:
                self.send([])
                time.sleep(TICK_SECONDS)
        time.sleep(TORCHRUN_REPORT_SECONDS)
        os._exit(1)  # Rank 0 is gone, and this rank may be deep in a collective that will never return.


@dataclass
class Heartbeat:
    reading: RankReading
    at: float
    pulse: CpuActivity | None = None  # Only for a rank of this host.


def diagnose(ranks: list[Heartbeat], now: float, stalled_for: float) -> list[RankReading]:
    """Mark the ranks that are frozen. A silent rank that is burning CPU, or said it would compile, is only busy."""
    slowest = min(heard.reading.steps for heard in ranks)
    working = all(heard.reading.state == "writing" for heard in ranks)
    readings = []
    for heard in ranks:
        reading, silence = heard.reading, now - heard.at
        beating = heard.pulse.is_active() if heard.pulse else reading.compiling
        if silence > SILENT_SECONDS and not beating:
            reading = replace(reading, state="frozen", trouble=f"has been silent for {silence:.0f} s")
        elif working and stalled_for > STALLED_SECONDS and reading.steps == slowest:
            reading = replace(reading, state="stalled", trouble=f"has finished no step for {stalled_for:.0f} s")
        readings.append(reading)
    return readings


class HeartbeatMonitor:
    """Rank 0's view of every rank."""

    def __init__(
        self,
        group: ControlGroup,
        status: RankStatus,
        emit: Callable[[StateEvent], None],
        fail: Callable[[Problem], None],
    ) -> None:
        self._group, self._status, self._emit, self._fail = group, status, emit, fail
        self._heard: dict[int, Heartbeat] = {}
        self._steps, self._stepped_at = 0, time.monotonic()
        for rank in range(1, group.size):
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def read(self) -> list[RankReading]:
        now, own = time.monotonic(), self._status.read()
        if own.steps != self._steps or own.state != "writing":
            self._steps, self._stepped_at = own.steps, now
        others = [self._heard[rank] for rank in sorted(self._heard)]
        return diagnose([Heartbeat(own, now), *others], now, now - self._stepped_at)

    def _listen(self, rank: int) -> None:
        host, pulse = "its host", None
        with suppress(RuntimeError):
            while True:
                report = msgspec.msgpack.decode(self._group.receive_report(rank), type=Report)
                host = report.reading.host
                if pulse is None and host == socket.gethostname():
                    pulse = CpuActivity(report.reading.pid)
                self._heard[rank] = Heartbeat(report.reading, time.monotonic(), pulse)
                for compile in report.compiles:
                    self._emit(Compiled(compile))
                if report.problem:
                    self._fail(report.problem)
        time.sleep(TORCHRUN_REPORT_SECONDS)
        self._fail(Problem(f"Rank {rank} on {host} went away without a word.", "Look at `tpuchat worker` there."))
