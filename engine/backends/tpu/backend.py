"""The TPU backend. Every new shape is a compile here, so all steps have fixed shapes and are compiled ahead."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from tpuchat import chips, libtpu_env, reservation
from tpuchat.engine.backends import active_experts
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.grouped_attention import GroupedAttention
from tpuchat.engine.backends.step import Compilation, Program, ProgramRejected, Shape, StepSpec
from tpuchat.engine.backends.tpu import duty_cycle, program
from tpuchat.engine.backends.tpu.uniform_shards import UniformShards
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import is_lost_peer, is_out_of_memory
from tpuchat.errors import Failure, summarize
from tpuchat.protocol.messages import Emit, Notice, Phase, Progress
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import RankReading

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_LARGEST_UPLOAD_BYTES = 1024**2


class TpuBackend(Backend):
    device_type = "tpu"
    compiler = "tpu"
    collectives = "tpu_dist"

    packages = ("torch_tpu", "libtpu")
    hub_kernel_packages = ("kernels", "jax")
    hub_kernel_extra = "kernels-tpu"

    memory_margin = 0.03  # For the loaded programs, fragmentation, and the error of the planner's prediction.
    runs_quantized = False
    compiles_eager_ops = True
    prefill_chunks = (32, 512)

    def __init__(self) -> None:
        super().__init__()
        self._shards: dict[object, UniformShards] = {}  # By model.
        self._last_write: program.CacheWrite | None = None

    def cache_copies(self, options: EngineOptions) -> int:
        """Only the fast path donates the cache to a step. Otherwise each step writes a new copy."""
        return 1 if options.fast_path == "on" and options.compile != "never" else 2

    def reserve(self, local_ranks: int, emit: Emit) -> list[int]:
        def announce(waiting_for: str) -> None:
            emit(Progress(Phase.STARTING, "Waiting for free chips"))
            emit(Notice(waiting_for, until_ready=True))

        first_choice = reservation.first_choice(local_ranks)
        reserved = reservation.reserve(local_ranks, announce)
        libtpu_env.set_visible_chips(reserved)
        if reserved != first_choice:
            emit(Notice(f"Other chips are in use, so the model runs on {chips.named(reserved)}."))
        return reserved

    def prepare_single_rank(self) -> None:
        libtpu_env.configure_single_chip()

    def prepare_launch(self, hosts: list[str], host_index: int, local_ranks: int) -> None:
        if hosts:
            libtpu_env.configure_slice(hosts, host_index, len(hosts) * local_ranks)
        else:
            libtpu_env.configure_local_group(local_ranks)
        # torch_tpu remembers the first values that this sets, which is why each group starts from a fresh process.
        torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=local_ranks)  # type: ignore[attr-defined]

    def join_group(self) -> ControlGroup:
        libtpu_env.keep_only_this_ranks_chip()
        try:
            return super().join_group()
        except Exception as error:  # Joining is what starts the chip.
            if is_lost_peer(error):
                raise
            raise self.start_failure(error) from error

    def start_failure(self, error: Exception) -> Failure:
        message = str(error)
        holders = chips.holders(set(re.findall(r"/dev/(?:vfio/|accel)\d+", message)))
        holders += [
            chips.describe_process(int(pid)) for pid in re.findall(r"in use by process with pid (\d+)", message)
        ]
        if holders:
            cause = f"The TPU is busy: it is held by {' and '.join(map(str, holders))}."
            return Failure(cause, "Wait for that process, or end it if it is yours.")
        if "already opened by another process" in message or "lockfile" in message:
            fix = f"To name another user's process, run: {reservation.DOCTOR_AS_ROOT}"
            return Failure(f"The TPU is busy: {summarize(error)}", fix)
        return super().start_failure(error)

    def set_matmul_precision(self, dtype: str) -> None:
        """By default a TPU rounds the inputs of a float32 matmul to bfloat16."""
        torch.set_float32_matmul_precision("highest" if dtype == "float32" else "medium")

    def restore_model(self, model: Any) -> None:
        self._shards.pop(model, None)

    @contextmanager
    def fast_path_changes(self, model: Any, shape: Shape) -> Iterator[None]:
        with ExitStack() as stack:
            if shape.kind != "prefill":
                stack.enter_context(GroupedAttention(model).installed())
            if shape.tokens == 1:
                stack.enter_context(active_experts.installed(model))
            yield

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Filling a tensor on the chip takes a compile for its shape, which is worth it only for the cache."""
        if math.prod(shape) * dtype.itemsize < _LARGEST_UPLOAD_BYTES:
            return super().zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def clear(self, tensor: torch.Tensor) -> None:
        tensor.data = self.zeros(tensor.shape, tensor.dtype)  # Its buffer may have been donated to a step that failed.

    def was_updated_in_place(self, tensor: torch.Tensor, earlier: torch.Tensor) -> bool:
        """A TPU tensor has no address to compare. But PJRT deletes a buffer whose memory a program has reused."""
        try:
            earlier.cpu()
        except RuntimeError as error:
            if "donated" in str(error):
                return True
            raise
        return False

    def compile_fast_step(self, step: StepSpec, group: ControlGroup) -> Compilation:
        """Trace the step into one program, collectives included.

        Ranks that ran different programs around a collective would deadlock or corrupt memory, so they compare what
        they have compiled before any of them runs it.
        """
        traced = _on_every_rank(group, step.shape.kind, partial(self._trace, step, group))

        def wait_quietly() -> None:
            with suppress(Exception):  # `finish` meets the same error, where the ranks can vote on it.
                traced.wait()

        def finish() -> Program:
            if not group.all_equal(_on_every_rank(group, step.shape.kind, traced.fingerprint)):
                raise ProgramRejected(f"the ranks compiled different {step.shape.kind} programs")
            self._last_write = traced.cache_write or self._last_write
            return traced

        return Compilation(compile=wait_quietly, finish=finish)

    def wait_for_cache_writes(self) -> None:
        if self._last_write:
            self._last_write.wait()

    def _trace(self, step: StepSpec, group: ControlGroup) -> program.TracedProgram:
        if step.model not in self._shards:
            self._shards[step.model] = UniformShards(step.model, group)
        shards = self._shards[step.model]
        # These changes last only while tracing, so the model stays as it was for the plain path and for generate().
        with shards.installed(), self.fast_path_changes(step.model, step.shape):
            return program.TracedProgram(step, shards.weights)

    def program_compile_seconds(self) -> list[float]:
        torch.accelerator.synchronize()  # Compiles run in the background, and the counts lag until they are done.
        return program.compile_seconds()

    def with_duty_cycles(self, readings: list[RankReading]) -> list[RankReading]:
        return self._duty_cycles.add_to(readings)

    @cached_property
    def _duty_cycles(self) -> duty_cycle.DutyCycles:
        return duty_cycle.for_this_host()


def _on_every_rank(group: ControlGroup, kind: str, build: Callable[[], _Result]) -> _Result:
    """Run one stage of building a step of this kind. If it fails on any rank, all of them raise ProgramRejected."""
    result, trouble = None, f"another rank could not build the {kind} step"
    try:
        result = build()
    except Exception as error:  # Tracing runs any model's code, and no collective, so the ranks can still vote.
        if is_out_of_memory(error):
            raise
        log.warning("The %s step could not be built", kind, exc_info=error)
        trouble = f"the {kind} step could not be built ({summarize(error, 200)})"
    if not group.all_true(result is not None) or result is None:
        raise ProgramRejected(trouble)
    return result
