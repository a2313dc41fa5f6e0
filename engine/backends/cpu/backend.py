"""The CPU backend."""

import math
import mmap
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import psutil
import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.cpu import attention, background, bf16_linear, graph_capture, kernels, layerwise
from tpuchat.engine.backends.step import Compilation, Program, StepSpec
from tpuchat.engine.distributed.control_group import ControlGroup


class CpuBackend(Backend):
    device_type = "cpu"
    compiler = "inductor"
    collectives = "gloo"

    default_model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    rank_noun = "rank"

    ranks_share_memory = True
    widens_bfloat16 = True
    has_exact_float32 = True
    samples_on_device = False
    draft_tokens = 5

    def __init__(self) -> None:
        super().__init__()
        self._skips_masked_positions = False  # True if the model's attention goes through our kernel.
        self._pages: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # What `zeros` mapped, by address.

    def default_dtype(self) -> str:
        return "float32"  # Most CPUs are slow at bfloat16 arithmetic.

    def spans(self, context: int) -> list[int]:
        return [context] if self._skips_masked_positions else super().spans(context)

    def draft_tokens_for(self, model: Any) -> int:
        return self.draft_tokens

    def claim(self) -> None:
        self.device = torch.device("cpu")
        kernels.load()

    def widen_bfloat16(self, model: Any, read_directly: Collection[torch.nn.Module] = ()) -> bool:
        return bf16_linear.widen(model, read_directly)

    @staticmethod
    def multiply_int8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        if not (kernels.loaded and weight.is_contiguous()):
            return Backend.multiply_int8(x, weight, scales)
        unscaled: Tensor = torch.ops.tpuchat.linear.default(x.float().contiguous(), weight)
        return (unscaled * scales).to(x.dtype)

    def prepare_model(self, model: Any, cache: Any) -> None:
        layerwise.install(model, cache)
        self._skips_masked_positions = attention.serves(model, cache)

    def restore_model(self, model: Any) -> None:
        layerwise.uninstall(model)

    def stand_in_on_cpu(self) -> Backend:
        stand_in = CpuBackend()
        stand_in.claim()
        return stand_in

    def running_the_model(self) -> AbstractContextManager[Any]:
        return background.MODULE_LOCK

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return super().zeros(shape, dtype)
        # Fresh pages cost nothing until they are written, so the cache's memory follows the tokens in use.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape).detach()
        self._pages[tensor.data_ptr()] = pages
        return tensor

    def clear(self, tensor: Tensor) -> None:
        if sys.platform == "linux" and (pages := self._pages.get(tensor.data_ptr())) is not None:
            pages.madvise(mmap.MADV_DONTNEED)  # They read as zeros again. Writing zeros would take memory for all.
        else:
            super().clear(tensor)

    def why_no_compiler(self) -> str | None:
        if kernels.compiler():
            return super().why_no_compiler()
        return "There is no C++ compiler, so the model runs eagerly. Install g++ to make it faster."

    def compile_plain_step(self, step: StepSpec) -> Compilation:
        run: Program
        if router := layerwise.router_of(step.model):
            run = router.through(layerwise.compile_layer(self.compiler), step.run)
        else:
            deferred = partial(background.DeferredGraph, compiler=self.compiler, settings={})
            run = torch.compile(step.run, backend=deferred, fullgraph=True, dynamic=False)
        return background.compilation(run)

    def compile_fast_step(self, step: StepSpec, group: ControlGroup) -> Compilation:
        plain, router = self.compile_plain_step(step), layerwise.router_of(step.model)
        if router is None or group.size > 1:  # A graph cannot hold a collective.
            return plain
        captured = graph_capture.CapturedStep(step, router, layerwise.compile_layer(self.compiler))
        return plain._replace(finish=lambda: captured)

    def memory(self) -> tuple[int | None, int | None]:
        return psutil.Process().memory_info().rss, psutil.virtual_memory().total
