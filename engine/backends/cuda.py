"""The CUDA backend: eager prefill, and decoding as a CUDA graph."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.grouped_attention import GroupedAttention
from tpuchat.engine.backends.step import Compilation, Shape, StepSpec
from tpuchat.engine.distributed.control_group import ControlGroup


class CudaBackend(Backend):
    device_type = "cuda"
    compiler = "inductor"
    collectives = "nccl"

    def default_dtype(self) -> str:
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"

    def join_group(self) -> ControlGroup:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return super().join_group()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        torch._dynamo.mark_static_address(tensor)  # A CUDA graph may write only to tensors that never move.
        return tensor

    def start_fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue the copy now. A later one would wait behind the next step, which also overwrites `tensor`."""
        on_host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return on_host

        return wait

    def fast_path_changes(self, model: Any, shape: Shape) -> AbstractContextManager[Any]:
        return GroupedAttention(model).installed()

    def compile_fast_step(self, step: StepSpec, group: ControlGroup) -> Compilation:
        compiled, attention = self.compile(step.run, mode="reduce-overhead"), GroupedAttention(step.model)

        def run() -> tuple[Tensor, ...]:
            with attention.installed():
                return compiled()

        return Compilation(lambda: run)
