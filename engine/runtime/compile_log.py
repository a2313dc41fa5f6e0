"""Reporting every compile as an event. The private APIs of Dynamo that count compiles are all in this file."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tpuchat.engine.backends.base import Backend
from tpuchat.errors import summarize
from tpuchat.protocol.messages import Compiled, Compiling, Emit
from tpuchat.protocol.records import Compile

_COMPILES_KEPT = 200


class Counts(NamedTuple):
    """How many Dynamo graphs and XLA programs have been compiled, and how many of them came from a cache."""

    graphs: int
    graphs_cached: int
    programs: int
    programs_cached: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def _dynamo_counters() -> Any:
    from torch._dynamo.utils import counters

    return counters


def _last_graph() -> tuple[float, str]:
    """How long Dynamo's latest compile took, and the guard that failed, if it was a recompile."""
    from torch._dynamo.utils import get_compilation_metrics

    for latest in get_compilation_metrics()[-1:]:
        return latest.entire_frame_compile_time_s or 0.0, latest.recompile_reason or ""
    return 0.0, ""


class CompileLog:
    def __init__(self, emit: Emit, backend: Backend, rank: int = 0) -> None:
        self._emit = emit
        self._backend = backend
        self._rank = rank
        self._finished: deque[tuple[float, Compile]] = deque(maxlen=_COMPILES_KEPT)

    def since(self, moment: float) -> list[Compile]:
        return [compile for finished_at, compile in self._finished if finished_at >= moment]

    def seconds_since(self, moment: float) -> float:
        """The time spent compiling since `moment`. A compile that was already under way counts only from then."""
        return round(sum(min(one.seconds, max(ended - moment, 0)) for ended, one in self._finished), 3)

    @contextmanager
    def expected(self, kind: str, shape: str, reason: str, eager: bool = False) -> Iterator[None]:
        """Report work that is meant to compile as one event, however many programs it takes.

        Work that is `eager` is reported only on a device that compiles eager operations.
        """
        if eager and not self._backend.compiles_eager_ops:
            yield
            return
        before, started = self._counts(), time.perf_counter()
        self._emit(Compiling(kind, shape, reason, time.time()))
        try:
            yield
        finally:
            new = self._counts().since(before)  # This waits for the device, so the clock is read after it.
            self._record(kind, shape, reason, time.perf_counter() - started, new)

    @contextmanager
    def none_expected(self, doing: str) -> Iterator[None]:
        """Watch work that must not compile. If it does, report that as an unexpected compile."""
        before, seconds_before = self._counts(), sum(self._backend.program_compile_seconds())
        try:
            yield
        finally:
            new = self._counts().since(before)
            if new.graphs:
                seconds, guard = _last_graph()
                reason = f"A guard failed: {summarize(Exception(guard))}" if guard else "A new graph was traced"
                self._record("graph", doing, reason, seconds, new, unexpected=True)
            elif new.programs:
                seconds = sum(self._backend.program_compile_seconds()) - seconds_before
                self._record("eager", doing, "An eager operation met a new shape", seconds, new, unexpected=True)

    def _record(
        self, kind: str, shape: str, reason: str, seconds: float, new: Counts, unexpected: bool = False
    ) -> None:
        if self._backend.compiles_eager_ops:
            cached = new.programs_cached == new.programs
        else:
            cached = 0 < new.graphs <= new.graphs_cached
        compile = Compile(
            kind=kind,
            shape=shape,
            reason=reason,
            seconds=round(seconds, 3),
            cached=cached,
            rank=self._rank,
            graphs=new.graphs,
            programs=new.programs,
            programs_cached=new.programs_cached,
            unexpected=unexpected,
        )
        self._finished.append((time.time(), compile))
        self._emit(Compiled(compile))

    def _counts(self) -> Counts:
        counters, xla = _dynamo_counters(), self._backend.program_compile_seconds()
        return Counts(
            counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"], len(xla), xla.count(0)
        )
