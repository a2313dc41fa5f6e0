"""A picture of the engine, built up from its events. The front keeps one too, to replay to clients."""

import time
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from tpuchat import text
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Compile, Loaded, Plan, Problem, RankReading

COMPILES_KEPT = 200
_READINGS_KEPT = 60


@dataclass
class EngineState:
    placed: m.Placed | None = None
    loaded: Loaded | None = None
    problem: Problem | None = None  # Why the engine has stopped, or could not start.
    is_exiting: bool = False  # Whether the front is exiting, and so cannot start the ranks again.
    progress: m.Progress = field(default_factory=lambda: m.Progress(m.Phase.STARTING, "Starting the engine"))
    compiling: m.Compiling | None = None
    compiles: list[Compile] = field(default_factory=list)
    warm_up: m.WarmUp = field(default_factory=lambda: m.WarmUp(0, 0))
    ranks: list[RankReading] = field(default_factory=list)
    recent_ranks: deque[list[RankReading]] = field(
        default_factory=lambda: deque(maxlen=_READINGS_KEPT)
    )  # One a second.
    changed_files: list[str] = field(default_factory=list)  # The loaded models and adapters that differ on disk.
    silent_s: float = 0.0  # How long the front has been silent, once it seems frozen. Otherwise zero.

    def apply(self, event: m.StateEvent) -> None:
        self.silent_s = 0.0
        match event:
            case m.Progress():
                self.progress = event
            case m.Placed():
                self.placed = event
            case m.Ready():
                self.loaded, self.changed_files = event.loaded, []
            case m.Compiling():
                self.compiling = event
            case m.Compiled():
                self.compiles = _latest([*self.compiles, event.compile])
                if event.compile.rank == 0:
                    finished = (event.compile.kind, event.compile.shape)
                    self.warm_up = replace(
                        self.warm_up, pending=[one for one in self.warm_up.pending if one != finished]
                    )
                    self.compiling = None
            case m.WarmUp():
                self.warm_up = event
            case m.Readings():
                self.ranks = event.ranks
                self.recent_ranks.append(event.ranks)
            case m.FilesChanged():
                self.changed_files = event.names
            case m.Restarted():
                vars(self).update(vars(self.restarted()))
            case m.Failed():
                self.is_exiting = event.is_final
                self.problem, self.loaded, self.compiling = event.problem, None, None
                self.ranks, self.changed_files, self.warm_up = [], [], m.WarmUp(0, 0)
                self.placed = self.restarted().placed

    def restarted(self) -> "EngineState":
        """Return the state of an engine that is starting again. Only the hardware is still known."""
        return EngineState(placed=m.Placed(self.placed.hardware) if self.placed else None)

    @property
    def plan(self) -> Plan | None:
        """The plan of the model that is loaded, or of the one that is loading."""
        return self.loaded.plan if self.loaded else self.placed.plan if self.placed else None

    @property
    def trouble(self) -> str:
        """Which process is running but frozen or stalled, in words. Empty if there is none."""
        if self.silent_s:
            return f"The engine is frozen: it has been silent for {self.silent_s:.0f} s"
        descriptions = (
            f"Rank {reading.rank} is {reading.state}: it {reading.trouble}" for reading in self.ranks if reading.trouble
        )
        return next(descriptions, "")

    @property
    def compile_activity(self) -> str:
        """What is compiling and for how long, in a few words. Empty if nothing is."""
        if not (compiling := self.compiling):
            return ""
        return f"Compiling {compiling.kind} {compiling.shape}, {time.time() - compiling.started_at:.0f} s"

    @property
    def warm_up_progress(self) -> str:
        """How many shapes have been compiled, as in "4/12". Empty if none is left."""
        done, total = self.warm_up.done, self.warm_up.total
        return f"{done}/{total}" if done < total else ""

    @property
    def is_held_by_a_compile(self) -> bool:
        """Whether a compile is running that replies have to wait for."""
        return self.compiling is not None and not self.compiling.background

    @property
    def activity(self) -> str:
        """What the engine is doing, in a few words. Empty when it is free to reply."""
        if self.problem:
            return "Engine stopped"
        if self.trouble:
            return self.trouble
        return self.compile_activity if self.is_held_by_a_compile else describe_progress(self.progress)


def _latest(compiles: list[Compile]) -> list[Compile]:
    """Keep the latest compiles of rank 0, and as many of the other ranks together, so that 63 cannot crowd out one."""
    for is_first_rank in (True, False):
        places = [place for place, compile in enumerate(compiles) if (compile.rank == 0) == is_first_rank]
        if len(places) > COMPILES_KEPT:
            del compiles[places[0]]
    return compiles


def describe_progress(progress: m.Progress) -> str:
    if not progress.total:
        return progress.activity
    if progress.in_bytes:
        return f"{progress.activity} {text.size(progress.done)} of {text.size(progress.total)}"
    return f"{progress.activity} {progress.done:,}/{progress.total:,}"
