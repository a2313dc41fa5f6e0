"""A step as one XLA program that updates the KV cache in place, and is launched without Dynamo.

torch.compile cannot ask torch_tpu to donate a buffer, so it copies the whole cache at each token. Its guards and
wrappers also take the host longer than a small model takes the chip. So we run the step once on placeholders, and
compile what torch_tpu recorded. Nothing is guarded afterwards, so the model must not change.

The private names of torch_tpu that this takes are all in this file.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.step import StepSpec


class CacheWrite:
    """torch_tpu saves a program to its disk cache from another thread, and has no way to wait for that."""

    def __init__(self, compile_s: float) -> None:
        self._since = time.time() - 0.02  # A file's clock is coarser than ours.
        # A write that fails is only logged, so give up while waiting still costs less than compiling again.
        self._deadline = time.monotonic() + min(compile_s / 2, 10)

    def wait(self) -> None:
        folder = os.environ.get("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT")
        while folder and time.monotonic() < self._deadline:
            with suppress(FileNotFoundError):
                if any(file.stat().st_mtime > self._since for file in Path(folder).glob("*/*.bin")):
                    return
            time.sleep(0.05)


class TracedProgram:
    """The constructor traces the step and starts the compiler. After `wait`, a call has the effect of `step.run`."""

    def __init__(self, step: StepSpec, weights: list[Tensor]) -> None:
        from torch_tpu._internal.compile import tpu_torch_compile

        self._execute = tpu_torch_compile.execute
        self._updated = [*step.kv_buffers, *step.state]
        # By identity, since a step that feeds itself also has its inputs among its state.
        self._arguments = list(
            dict.fromkeys([*self._updated, step.input_ids, step.position, *step.constants, *weights])
        )
        self._seconds_before = sum(compile_seconds())
        with _recording_operations():
            with _replaced_by_placeholders([*self._arguments, *step.scratch]) as placeholders:
                outputs = step.run()
                results = [*(tensor.data for tensor in self._updated), *outputs]
            self._compiling = tpu_torch_compile.async_traverse_and_compile(
                result_tensors=results,
                argument_tensors=placeholders[: len(self._arguments)],
                donated_inputs=list(range(len(step.kv_buffers))),
            )

    def wait(self) -> None:
        """Wait for the compiler, without the GIL. Safe to call from any thread."""
        self._executable = self._compiling.get()
        compile_s = sum(compile_seconds()) - self._seconds_before
        self.cache_write = CacheWrite(compile_s) if compile_s else None  # None if it came from the cache.

    def __call__(self) -> tuple[Tensor, ...]:
        results = self._execute(self._executable, self._arguments)
        # XLA returns new tensors, even where it reused a donated buffer, so point the old ones at them.
        for tensor, result in zip(self._updated, results, strict=False):
            tensor.data = result
        return tuple(results[len(self._updated) :])

    def fingerprint(self) -> str:
        """Equal on two ranks only if they compiled the same program. It raises if the compile failed."""
        if not (fingerprint := self._compiling.get().fingerprint_executable()):
            raise RuntimeError("torch_tpu gave no fingerprint for the program")
        return str(fingerprint)


@contextmanager
def _recording_operations() -> Iterator[None]:
    """Make torch_tpu record operations instead of running them, and models take their branches for torch.compile."""
    from torch_tpu._internal.execution_mode import EagerMode, set_eager_mode

    with set_eager_mode(EagerMode._INTERNAL_COMPILE_FX_GRAPH), torch.compiler._compile_session_context():
        yield


@contextmanager
def _replaced_by_placeholders(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Swap the data of each tensor for a placeholder, which reaches whatever module or cache holds the tensor."""
    from torch_tpu._internal.compile import tpu_torch_compile

    real = [tensor.data for tensor in tensors]
    placeholders = [tpu_torch_compile.placeholder_like(tensor) for tensor in tensors]
    try:
        for tensor, placeholder in zip(tensors, placeholders, strict=True):
            tensor.data = placeholder.clone()  # A clone, so that an update in place leaves the argument itself alone.
        yield placeholders
    finally:
        for tensor, data in zip(tensors, real, strict=True):
            tensor.data = data


def compile_seconds() -> list[float]:
    """How long each program that torch_tpu holds took to compile."""
    stats: Any = torch.tpu._get_cache_stats()  # type: ignore[attr-defined]
    return [entry.compilation_duration.total_seconds() for entry in stats.per_entry_stats]
