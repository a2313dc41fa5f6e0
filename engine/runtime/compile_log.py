"""Every compile as an event. All the private APIs that count compiles are in this file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tpuchat.errors import summarize
from tpuchat.protocol.messages import Compiled, Compiling, StateEvent
from tpuchat.protocol.records import Compile

Emit = Callable[[StateEvent], None]


class Counts(NamedTuple):
    graphs: int
    graphs_cached: int
    programs: int
    programs_cached: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def _dynamo_counters() -> Any:
    from torch._dynamo.utils import counters

    return counters


def xla_compile_seconds() -> list[float]:
    """Of each program that torch_tpu holds. One that came from its disk cache took zero."""
    stats = torch.tpu._get_cache_stats()  # type: ignore[attr-defined]
    return [entry.compilation_duration.total_seconds() for entry in stats.per_entry_stats]


def last_graph() -> tuple[float, str]:
    """How long Dynamo's latest compile took, and the guard that failed, if it was a recompile."""
    from torch._dynamo.utils import get_compilation_metrics

    for latest in get_compilation_metrics()[-1:]:
        return latest.entire_frame_compile_time_s or 0.0, latest.recompile_reason or ""
    return 0.0, ""


class CompileLog:
    def __init__(self, emit: Emit, on_tpu: bool, rank: int = 0) -> None:
        self._emit = emit
        self._on_tpu = on_tpu
        self._rank = rank
        self._finished: list[tuple[float, Compile]] = []
        self.current: Compiling | None = None

    def since(self, moment: float) -> list[Compile]:
        return [compile for finished_at, compile in self._finished if finished_at >= moment]

    def seconds_since(self, moment: float) -> float:
        """A compile that was under way counts only from then."""
        return round(sum(min(one.seconds, max(ended - moment, 0)) for ended, one in self._finished), 3)

    @contextmanager
    def expected(self, kind: str, shape: str, reason: str, only_if_any: bool = False) -> Iterator[None]:
        """Work that is meant to compile, as one event however many programs it takes."""
        if only_if_any and not self._on_tpu:  # Eager work compiles nowhere else.
            yield
            return
        before, started = self._counts(), time.perf_counter()
        self.current = Compiling(kind, shape, reason, time.time())
        self._emit(self.current)
        try:
            yield
        finally:
            self.current = None
            self._record(kind, shape, reason, time.perf_counter() - started, self._counts().since(before))

    @contextmanager
    def none_expected(self, doing: str) -> Iterator[None]:
        """Work that must not compile. If it does, that is an event too."""
        before, xla_before = self._counts(), sum(self._xla_seconds())
        try:
            yield
        finally:
            new = self._counts().since(before)
            if new.graphs:
                seconds, guard = last_graph()
                reason = f"A guard failed: {summarize(Exception(guard))}" if guard else "A new graph was traced"
                self._record("graph", doing, reason, seconds, new, unexpected=True)
            elif new.programs:
                seconds = sum(self._xla_seconds()) - xla_before
                self._record("eager", doing, "An eager operation met a new shape", seconds, new, unexpected=True)

    def _record(
        self, kind: str, shape: str, reason: str, seconds: float, new: Counts, unexpected: bool = False
    ) -> None:
        cached = new.programs_cached == new.programs if self._on_tpu else 0 < new.graphs <= new.graphs_cached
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

    def _xla_seconds(self) -> list[float]:
        if not self._on_tpu:
            return []
        torch.accelerator.synchronize()  # Compiles run in the background, and the counts lag until they are done.
        return xla_compile_seconds()

    def _counts(self) -> Counts:
        counters, xla = _dynamo_counters(), self._xla_seconds()
        return Counts(
            counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"], len(xla), xla.count(0)
        )
