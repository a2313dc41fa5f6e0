"""Tells a rank that is frozen or stalled from one that is only busy. Time is counted in the front's ticks."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from tpuchat.protocol.messages import Phase
from tpuchat.protocol.records import RankReading

SILENT_SECONDS = 10
STALLED_SECONDS = 60
GIVE_UP_SECONDS = 600
_IDLE_CPU_SECONDS = 0.05  # The CPU time that an idle process may use in one tick.
_ACTIVE_SECONDS = 4
# CpuActivity needs a few ticks before it can report idleness, so sampling starts before a rank counts as silent.
_START_SAMPLING_SECONDS = SILENT_SECONDS - _ACTIVE_SECONDS - 1


class CpuActivity:
    """Watches the CPU time of a process and its children, such as a compiler. Each call counts as one tick."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu_seconds = 0.0
        self._idle_ticks = 0

    def __call__(self) -> bool:
        """Return whether they have used the CPU in the last few ticks."""
        self._idle_ticks += 1
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            spent = sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))
            if abs(spent - self._cpu_seconds) > _IDLE_CPU_SECONDS:  # It falls when a child exits.
                self._idle_ticks = 0
            self._cpu_seconds = spent
        return self._idle_ticks < _ACTIVE_SECONDS


@dataclass
class _Rank:
    reading: RankReading
    uses_cpu: Callable[[], bool] | None  # None for a rank of another host.
    silent_s: int = 0


class Health:
    """Collects the heartbeats of one launch's ranks."""

    def __init__(self, watch_cpu: Callable[[int], Callable[[], bool]] = CpuActivity) -> None:
        self._watch_cpu = watch_cpu
        self._ranks: dict[int, _Rank] = {}
        self._stalled_s = self._idle_trouble_s = 0

    @property
    def has_heartbeats(self) -> bool:
        return bool(self._ranks)

    @property
    def should_give_up(self) -> bool:
        """Whether a rank has been in trouble for so long, with nothing computing, that waiting is of no use."""
        return self._idle_trouble_s > GIVE_UP_SECONDS

    def record_heartbeats(self, readings: list[RankReading]) -> None:
        """Record one heartbeat from rank 0.

        Other ranks report through it, so their silence is counted in its heartbeats. Its own is counted in `tick`.
        """
        for rank in self._ranks.values():
            rank.silent_s += 1
        for reading in readings:
            if known := self._ranks.get(reading.rank):
                if reading.rank == 0 and reading.steps != known.reading.steps:
                    self._stalled_s = 0
                known.reading, known.silent_s = reading, 0
            else:
                is_local = reading.host == socket.gethostname()
                self._ranks[reading.rank] = _Rank(reading, self._watch_cpu(reading.pid) if is_local else None)

    def tick_while_starting(self, pids: list[int]) -> list[RankReading]:
        """Let a second pass before the first heartbeat, and return a reading for each rank that is frozen.

        Silence means nothing yet, since a rank may be waiting for the Hub or for other hosts. A stopped process does.
        """
        stopped = {rank: pid for rank, pid in enumerate(pids) if _is_stopped(pid)}
        self._idle_trouble_s = self._idle_trouble_s + 1 if stopped else 0
        if self._idle_trouble_s <= SILENT_SECONDS:
            return []
        trouble = f"has been stopped by a signal for {self._idle_trouble_s} s"
        return [
            RankReading(rank=rank, host=socket.gethostname(), pid=pid, state="frozen", trouble=trouble)
            for rank, pid in stopped.items()
        ]

    def tick(self, phase: Phase, compiling: bool) -> list[RankReading]:
        """Let a second pass, and return every rank's reading. `phase` and `compiling` are rank 0's."""
        ranks = [rank for _, rank in sorted(self._ranks.items())]
        ranks[0].silent_s += 1
        if compiling:  # A compile may hold the GIL, and so keep rank 0 from saying this itself.
            ranks[0].reading = replace(ranks[0].reading, state="compiling", compiling=True)
        should_step = phase in (Phase.PREFILL, Phase.DECODE) and not any(rank.reading.compiling for rank in ranks)
        self._stalled_s = self._stalled_s + 1 if should_step else 0

        fewest_steps = min(rank.reading.steps for rank in ranks)
        readings, any_busy = [], False
        for rank in ranks:
            reading, is_stalled = rank.reading, self._stalled_s > STALLED_SECONDS
            should_sample_cpu = rank.silent_s > _START_SAMPLING_SECONDS or is_stalled
            is_busy = should_sample_cpu and (rank.uses_cpu() if rank.uses_cpu else reading.compiling)
            if rank.silent_s > SILENT_SECONDS and not is_busy:
                reading = replace(reading, state="frozen", trouble=f"has been silent for {rank.silent_s} s")
            elif is_stalled and reading.steps == fewest_steps:
                reading = replace(reading, state="stalled", trouble=f"has finished no step for {self._stalled_s} s")
            readings.append(reading)
            any_busy |= is_busy
        in_trouble = any(reading.trouble for reading in readings)
        self._idle_trouble_s = self._idle_trouble_s + 1 if in_trouble and not any_busy else 0
        return readings


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
