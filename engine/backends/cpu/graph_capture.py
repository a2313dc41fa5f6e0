"""What a CUDA graph does, for a CPU: record the kernel calls of a compiled layer once, then repeat only those.

Between two layers the weights flush the processor's caches, so that Dynamo's guards and Inductor's wrapper would
take as long as the arithmetic does.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tpuchat.engine.backends.cpu import kernels

_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    """Its calls read and write the very tensors that they did while recording, which it keeps alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self.repeatable = True

    def play(self) -> None:
        for call in self.calls:
            call()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name in _inductor_kernels():
                stack.enter_context(patch.object(module, name, partial(self._note_and_call, getattr(module, name))))
            with self:
                yield

    def __torch_dispatch__(self, op: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if bind := kernels.BINDERS.get(op):
            out, call = bind(*args)
            self._note_and_call(call)
            return out
        out = op(*args, **kwargs or {})
        if _DEPENDS_ON_DATA.intersection(op.tags) or op.namespace not in ("aten", "inductor"):
            self.repeatable = False
        elif op._schema.is_mutable:
            self.calls.append(partial(op, *args, **kwargs or {}))
        elif not op.is_view:
            self.calls.append(partial(_compute_into, out, op, args, kwargs or {}))
        return out

    def _note_and_call(self, kernel: Callable[..., object], *args: object) -> None:
        self.calls.append(call := partial(kernel, *args))
        call()


def _compute_into(out: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    fresh = op(*args, **kwargs)
    for kept, new in [(out, fresh)] if isinstance(out, Tensor) else zip(out, fresh, strict=True):
        kept.copy_(new)


def _inductor_kernels() -> Iterator[tuple[Any, str]]:
    """They take their tensors' memory directly, unseen by any dispatch mode."""
    from torch._inductor.codecache import PyCodeCache

    return ((module, name) for module in PyCodeCache.modules for name in vars(module) if name.startswith("cpp_"))
