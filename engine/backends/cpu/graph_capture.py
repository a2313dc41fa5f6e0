"""What a CUDA graph does, for a CPU: record the kernel calls of a step once, then repeat only those.

The weights of each layer flush the processor's caches. The Python between the kernels, with Dynamo's guards and
Inductor's wrappers, then runs so slowly that it would take nearly as long as the arithmetic.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tpuchat.engine.backends.cpu import kernels, layerwise
from tpuchat.engine.backends.step import Program, StepSpec

log = logging.getLogger(__name__)
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CpuGraph(TorchDispatchMode):
    """A list of kernel calls. They read and write the very tensors that they did while it was recorded."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_repeatable = True
        self._calls: list[Callable[[], object]] = []

    def replay(self) -> None:
        for call in self._calls:
            call()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record torch's operators through this dispatch mode, and Inductor's kernels by wrapping them."""
        originals = list(_inductor_kernels())
        for namespace, name, kernel in originals:
            namespace[name] = partial(self._record_and_call, kernel)
        try:
            with self:
                yield
        finally:
            for namespace, name, kernel in originals:
                namespace[name] = kernel

    def call_compiled(self, run_layer: layerwise.RunLayer, *args: Any, **kwargs: Any) -> Any:
        """Call a compiled layer while recording. Dynamo must not see the mode, or it would compile the layer again."""
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            with layerwise.beneath_dynamo(self):
                return run_layer(*args, **kwargs)
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if bind := kernels.BINDERS.get(op):
            output, call = bind(*args)
            self._record_and_call(call)
            return output
        output = op(*args, **kwargs)
        if _DEPENDS_ON_DATA.intersection(op.tags) or op.namespace not in ("aten", "inductor"):
            self.is_repeatable = False
        elif op._schema.is_mutable:
            self._calls.append(partial(op, *args, **kwargs))
        elif not op.is_view:
            self._calls.append(partial(_compute_into, output, op, args, kwargs))
        return output

    def _record_and_call(self, kernel: Callable[..., object], *args: object) -> None:
        call = partial(kernel, *args)
        self._calls.append(call)
        call()


class CapturedStep:
    """A step that is captured on its first run. If the graph is not exact, it goes on calling the compiled layers."""

    def __init__(self, step: StepSpec, router: layerwise.LayerRouter, run_layer: layerwise.RunLayer) -> None:
        self._step, self._router, self._run_layer = step, router, run_layer
        self._run: Program | None = None

    def __call__(self) -> tuple[Tensor, ...]:
        self._run = self._run or self._capture()
        return self._run()

    def _capture(self) -> Program:
        step, graph = self._step, CpuGraph()
        uncaptured = self._router.through(self._run_layer, step.run)
        with _inputs_kept(step):
            expected = uncaptured()
        # Record with other inputs, so that a call that the graph missed leaves a stale value for the check to find.
        with _inputs_kept(step):
            step.input_ids.add_(1)
            step.position.add_(1)
            with graph.recording():
                outputs = self._router.through(partial(graph.call_compiled, self._run_layer), step.run)()

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        with _inputs_kept(step):
            if graph.is_repeatable and all(map(torch.equal, expected, replay())):
                return replay
        log.info("The %s step cannot be captured, so its layers run through Dynamo", step.shape.kind)
        return uncaptured


@contextmanager
def _inputs_kept(step: StepSpec) -> Iterator[None]:
    """Put the step's inputs and recurrent state back afterwards, so that it can be run again."""
    saved = [(tensor, tensor.clone()) for tensor in (step.input_ids, step.position, *step.state)]
    yield
    for tensor, value in saved:
        tensor.copy_(value)


def _compute_into(output: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run an operator again, and copy its results into the tensors that the later calls of the graph read."""
    results = op(*args, **kwargs)
    if isinstance(output, Tensor):
        output, results = [output], [results]
    for recorded, result in zip(output, results, strict=True):
        recorded.copy_(result)


def _inductor_kernels() -> Iterator[tuple[dict[str, Any], str, Callable[..., object]]]:
    """The C++ kernels in the modules that Inductor has generated. No dispatch mode sees them run."""
    from torch._inductor.codecache import PyCodeCache

    for module in PyCodeCache.modules:
        namespace = vars(module)
        yield from ((namespace, name, namespace[name]) for name in namespace if name.startswith("cpp_"))
