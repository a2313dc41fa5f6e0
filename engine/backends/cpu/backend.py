"""The CPU backend."""

import math
import mmap
from typing import Any

import psutil
import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.cpu import bf16_linear, graph_capture, kernels, layerwise
from tpuchat.engine.backends.step import Program, StepSpec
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

    def default_dtype(self) -> str:
        return "float32"  # Most CPUs are slow at bfloat16 arithmetic.

    def decode_spans(self, context: int) -> list[int]:
        return [context]  # Our attention kernel skips the positions that are masked.

    def claim(self) -> None:
        self.device = torch.device("cpu")
        kernels.load()

    def widen_bfloat16(self, model: Any) -> bool:
        return bf16_linear.widen(model)

    def prepare_model(self, model: Any, cache: Any) -> None:
        layerwise.install(model, cache)

    def restore_model(self, model: Any) -> None:
        layerwise.uninstall(model)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return super().zeros(shape, dtype)
        # Fresh pages cost nothing until they are written, so the cache's memory follows the tokens in use.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        return torch.frombuffer(pages, dtype=dtype).view(shape).detach()

    def why_no_compiler(self) -> str | None:
        if kernels.compiler():
            return None
        return "There is no C++ compiler, so the model runs eagerly. Install g++ to make it faster."

    def compile_plain_step(self, step: StepSpec) -> Program:
        router = layerwise.router_of(step.model)
        if router is None:
            return super().compile_plain_step(step)
        return router.through(layerwise.compile_layer(self.compiler), step.run)

    def compile_fast_step(self, step: StepSpec, group: ControlGroup) -> Program:
        router = layerwise.router_of(step.model)
        if router is None or group.size > 1:  # A graph cannot hold a collective.
            return self.compile_plain_step(step)
        return graph_capture.CapturedStep(step, router, layerwise.compile_layer(self.compiler))

    def memory(self) -> tuple[int | None, int | None]:
        return psutil.Process().memory_info().rss, psutil.virtual_memory().total
