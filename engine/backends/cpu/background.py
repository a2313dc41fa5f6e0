"""Running Inductor in another thread, so that the engine can write replies while it works.

Dynamo has to trace a real call, so that part stays on the main thread. It is the short part.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.step import Compilation, Program

# A reply gives up the GIL at each of its thousand operations a token. With Python's default of 5 ms, it would then
# wait that long each time for the compiler to give it back.
_GIL_SWITCH_SECONDS = 20e-6
_traced: ContextVar[list["DeferredGraph"] | None] = ContextVar("traced", default=None)  # Set while a step is traced.

# While Inductor traces with torch.fx, it patches nn.Module for the whole process, and a model that ran then would fail.
# So it takes this lock for each such trace, and the engine takes it to run the model.
MODULE_LOCK = threading.RLock()


class DeferredGraph:
    """What our backend gives Dynamo for a graph. It runs uncompiled while its step is being traced."""

    def __init__(
        self, graph: torch.fx.GraphModule, examples: list[Tensor], compiler: str, settings: dict[str, Any]
    ) -> None:
        """`compiler` names a backend of torch.compile, and `settings` are Inductor's."""
        self._graph, self._examples, self._compiler, self._settings = graph, examples, compiler, settings
        self._context = torch._guards.TracingContext.get()  # Inductor's caches need what Dynamo knows of the inputs.
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *arguments: Tensor) -> Any:
        if self._compiled is None and (traced := _traced.get()) is not None:
            traced.append(self)
            return self._graph(*arguments)
        return self.compile()(*arguments)

    def compile(self) -> Callable[..., Any]:
        if self._compiled is None:
            with torch.no_grad(), torch._guards.tracing(self._context), torch._inductor.config.patch(self._settings):
                self._compiled = torch._dynamo.lookup_backend(self._compiler)(self._graph, self._examples)
        return self._compiled


def compilation(run: Program) -> Compilation:
    """The stages of compiling `run`, whose calls of torch.compile have DeferredGraph as their backend."""
    graphs: list[DeferredGraph] = []

    def trace() -> tuple[Tensor, ...]:
        token = _traced.set(graphs)
        try:
            return run()
        finally:
            _traced.reset(token)

    def compile_graphs() -> None:
        with _sharing_the_process():
            for graph in graphs:
                graph.compile()

    return Compilation(trace=trace, compile=compile_graphs, finish=lambda: run)


@contextmanager
def _sharing_the_process() -> Iterator[None]:
    """Keep the compiler out of the way of the replies that the main thread writes meanwhile."""
    tracer: Any = torch.fx.Tracer
    usual_trace, usual_seconds = tracer.trace, sys.getswitchinterval()

    def trace_alone(*args: Any, **kwargs: Any) -> Any:
        with MODULE_LOCK:
            return usual_trace(*args, **kwargs)

    tracer.trace = trace_alone
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    try:
        yield
    finally:
        tracer.trace = usual_trace
        sys.setswitchinterval(usual_seconds)
