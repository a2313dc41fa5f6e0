"""The compile of one shape, in pieces between which the engine is free to serve replies."""

import time
from collections.abc import Callable
from concurrent import futures
from contextlib import AbstractContextManager
from typing import Any

import torch

from tpuchat.engine.backends.step import Compilation, Program, Shape
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.model_runner import ModelRunner

_PURPOSES = {
    "prefill": "Reads the prompt {tokens} tokens at a time, with up to {span:,} in the cache",
    "decode": "Writes a token, with up to {span:,} in the cache",
    "verify": "Checks tokens drafted from the prompt, with up to {span:,} in the cache",
}
_compiler_thread = futures.ThreadPoolExecutor(max_workers=1, thread_name_prefix="compiler")


class CompileJob:
    """The constructor traces the step and starts the compiler thread, and `finish` returns the program.

    Both may launch the step, so they need an empty cache.
    """

    def __init__(
        self, runner: ModelRunner, compiles: CompileLog, kind: str, shape: Shape, begin: Callable[[], Compilation]
    ) -> None:
        """`kind` is what clients are told that this compile is."""
        self._shape, self._runner, self._compiles = shape, runner, compiles
        self._report = compiles.begin(kind, str(shape), _PURPOSES[shape.kind].format(**shape._asdict()))
        try:
            self._compilation = begin()
            if trace := self._compilation.trace:
                with _many_variants():
                    self._launch(trace)
        except Exception:
            compiles.end(self._report)
            raise
        self._compiled_at = _compiler_thread.submit(self._compile)

    @property
    def runs_in_background(self) -> bool:
        """Whether another thread compiles the step. Otherwise `finish` does."""
        return self._compilation.compile is not None

    @property
    def is_compiled(self) -> bool:
        """Whether the compiler thread has finished."""
        return self._compiled_at.done()

    def announce_background(self) -> None:
        self._compiles.set_background(self._report, True)

    def wait(self) -> None:
        """Wait for the compiler thread, which cannot be interrupted."""
        if not self.is_compiled:
            self._compiles.set_background(self._report, False)
            futures.wait([self._compiled_at])
            self.announce_background()

    def finish(self) -> Program:
        """Wait for the program and run it once, because torch.compile compiles on the first call."""
        idle_s, resumed_at = 0.0, time.monotonic()
        if self._report.event.background:
            self._compiles.set_background(self._report, False)
        try:
            idle_s = max(resumed_at - self._compiled_at.result(), 0)
            with _many_variants():
                program = self._compilation.finish()
                self._launch(program)
            return program
        finally:
            self._compiles.end(self._report, idle_s)

    def abandon(self) -> None:
        self.wait()
        self._compiles.end(self._report)

    def _compile(self) -> float:
        if self._compilation.compile:
            self._compilation.compile()
        return time.monotonic()

    def _launch(self, program: Program) -> None:
        self._runner.launch(self._shape, [0] * self._shape.tokens, program)
        self._runner.cache.rewind(0)


def _many_variants() -> AbstractContextManager[Any]:
    """Each shape, and each kind of layer, is a variant of one function, and Dynamo allows only 8 by default."""
    patched: AbstractContextManager[Any] = torch._dynamo.config.patch(
        recompile_limit=1024, accumulated_recompile_limit=1024
    )
    return patched
