"""Reporting every compile as an event. The private APIs of Dynamo that count compiles are all in this file."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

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
        # A program counts as cached while it is still compiling, so `programs_cached` can go down.
        return Counts(*(max(now - then, 0) for now, then in zip(self, earlier, strict=True)))


@dataclass
class OpenCompile:
    """A compile that has been announced and has not ended."""

    event: Compiling
    before: Counts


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
        self._open: list[OpenCompile] = []  # Others may begin and end while one runs in the background.
        self._reported = Counts(0, 0, 0, 0)  # What `none_expected` need not report.
        self._done_once: set[tuple[str, str]] = set()

    def since(self, moment: float) -> list[Compile]:
        return [compile for finished_at, compile in self._finished if finished_at >= moment]

    def seconds_since(self, moment: float) -> float:
        """The time spent compiling since `moment`. A compile that was already under way counts only from then."""
        return round(sum(min(one.seconds, max(ended - moment, 0)) for ended, one in self._finished), 3)

    def begin(self, kind: str, shape: str, reason: str) -> OpenCompile:
        """Announce work that is meant to compile. It is one event, however many programs it takes."""
        compile = OpenCompile(Compiling(kind, shape, reason, time.time()), self._counts())
        self._open.append(compile)
        self._emit(compile.event)
        return compile

    def set_background(self, compile: OpenCompile, background: bool) -> None:
        """Tell clients whether replies go on during this compile."""
        compile.event = replace(compile.event, background=background)
        self._emit(compile.event)

    def end(self, compile: OpenCompile, idle_s: float = 0.0) -> None:
        """Report a compile as finished, leaving out the `idle_s` for which its result waited for a reply to end."""
        self._open.remove(compile)
        self._reported = self._counts()  # This waits for the device, so the clock is read after it.
        event, new = compile.event, self._reported.since(compile.before)
        self._record(event.kind, event.shape, event.reason, time.time() - event.started_at - idle_s, new)

    @contextmanager
    def expected(self, kind: str, shape: str, reason: str) -> Iterator[None]:
        """Report eager work as a compile, on a device that compiles eager operations."""
        if not self._backend.compiles_eager_ops:
            yield
            return
        compile = self.begin(kind, shape, reason)
        try:
            yield
        finally:
            self.end(compile)

    @contextmanager
    def expected_once(self, kind: str, shape: str, reason: str) -> Iterator[None]:
        """Report eager work as a compile only the first time that it runs in this shape."""
        with nullcontext() if (kind, shape) in self._done_once else self.expected(kind, shape, reason):
            yield
        self._done_once.add((kind, shape))

    def expect_again(self) -> None:
        """Note that the model has changed, so work that has run before will compile again."""
        self._done_once.clear()

    @contextmanager
    def none_expected(self, doing: str) -> Iterator[None]:
        """Watch work that must not compile. If it does, report that as an unexpected compile."""
        self._reported, seconds_before = self._counts(), sum(self._backend.program_compile_seconds())
        try:
            yield
        finally:
            now = self._counts()
            new, self._reported = now.since(self._reported), now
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
        if self._open:  # Clients take Compiled to mean that nothing is compiling.
            self._emit(self._open[-1].event)

    def _counts(self) -> Counts:
        counters, xla = _dynamo_counters(), self._backend.program_compile_seconds()
        return Counts(
            counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"], len(xla), xla.count(0)
        )
