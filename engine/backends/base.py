"""The interface that each kind of device implements, with the behaviour that most of them share."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tpuchat import toolchain
from tpuchat.engine.backends import int8
from tpuchat.engine.backends.step import Compilation, Shape, StepSpec
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.errors import Failure, summarize
from tpuchat.protocol.messages import Emit
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import RankReading

_Function = TypeVar("_Function", bound=Callable[..., Any])
SEE_THE_DOCTOR = "`tpuchat doctor` says more; --device cpu runs without the chips."
_SHORTEST_SPAN = 1024


class Backend:
    """Everything that depends on the kind of device. Making one claims nothing, so the planner can use it too."""

    device_type: str
    compiler: str  # The backend of torch.compile.
    collectives: str  # The backend of torch.distributed.

    default_model = "Qwen/Qwen3-0.6B"
    rank_noun = "chip"  # What one rank runs on, in messages.
    packages: tuple[str, ...] = ()  # Their versions are saved with each reply.
    hub_kernel_packages: tuple[str, ...] = ("kernels",)  # What --kernels needs, and the extra that installs it.
    hub_kernel_extra = "kernels"

    memory_margin = 0.0  # The share of a device's memory that no plan may use.
    ranks_share_memory = False
    runs_quantized = True
    widens_bfloat16 = False  # Whether it implements `widen_bfloat16`.
    has_exact_float32 = False  # Accelerators may multiply float32 matrices in fewer bits.
    compiles_eager_ops = False  # Whether even an eager operation is compiled for each new shape.
    samples_on_device = True  # If so, a step needs nothing from the host, and is launched before the last is read.
    prefill_chunks: tuple[int, ...] = ()  # The sizes to compile. With none, prefill runs eagerly at its exact size.
    draft_tokens = 7  # How many tokens prompt lookup may guess in one step.

    def __init__(self) -> None:
        self.device = torch.device("meta")  # Until `claim` is called.

    @property
    def name(self) -> str:
        return self.device_type.upper()

    # Planning

    def default_dtype(self) -> str:
        return "bfloat16"

    def cache_copies(self, options: EngineOptions) -> int:
        """How many copies of the KV cache are in memory during a step."""
        return 1

    def spans(self, context: int) -> list[int]:
        """The spans to compile for, in ascending order, so that a step's cost follows the tokens in use."""
        spans, span = [], _SHORTEST_SPAN
        while 2 * span <= context:
            spans.append(span)
            span *= 4
        return [*spans, context]

    def draft_tokens_for(self, model: Any) -> int:
        """How many tokens to draft. Zero for a mixture of experts, where each token would read different experts."""
        return 0 if any("experts" in name.split(".") for name, _ in model.named_modules()) else self.draft_tokens

    # Starting

    def reserve(self, local_ranks: int, emit: Emit) -> list[int]:
        """Choose free chips for this host's ranks, waiting for them if need be, and return their numbers."""
        return list(range(local_ranks))

    def prepare_single_rank(self) -> None:
        """Set the environment for a model that runs in this process alone."""

    def prepare_launch(self, hosts: list[str], host_index: int, local_ranks: int) -> None:
        """Set the environment that the ranks of this host will inherit from torchrun."""

    def join_group(self) -> ControlGroup:
        """Join the other ranks that torchrun started."""
        return ControlGroup.join(self.collectives)

    def claim(self) -> None:
        """Take the device for this process."""
        try:
            # On a TPU that cannot start, a copy raises, where making the tensor on the device would abort the process.
            self.device = torch.zeros(1).to(self.device_type).device
        except RuntimeError as error:
            raise self.start_failure(error) from error

    def start_failure(self, error: Exception) -> Failure:
        """Explain why the device did not start."""
        return Failure(f"The {self.name} is there but did not start: {summarize(error)}", SEE_THE_DOCTOR)

    # Running a model

    def set_matmul_precision(self, dtype: str) -> None:
        """Make matmuls as precise as a model of this dtype expects."""

    def widen_bfloat16(self, model: Any, read_directly: Collection[torch.nn.Module] = ()) -> bool:
        """Make the model compute in float32 from weights that stay in bfloat16. Returns whether it could.

        The weights of the layers in `read_directly` become float32, since the model multiplies by them itself.
        """
        return False

    @staticmethod
    def multiply_int8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return int8.multiply(x, weight, scales)

    def prepare_model(self, model: Any, cache: Any) -> None:
        """Change the model for the static loop, which will pass it `cache`."""

    def restore_model(self, model: Any) -> None:
        """Undo `prepare_model`, and let go of whatever was kept for compiling this model."""

    def fast_path_changes(self, model: Any, shape: Shape) -> AbstractContextManager[Any]:
        """Put in the functions that the fast path runs in place of the model's own, for a step of this shape."""
        return nullcontext()

    def stand_in_on_cpu(self) -> "Backend":
        """A backend that feeds a model on the CPU eagerly, but in the same kinds of step as this one."""
        stand_in = Backend()
        stand_in.device, stand_in.samples_on_device = torch.device("cpu"), False
        stand_in.prefill_chunks = self.prefill_chunks
        return stand_in

    def running_the_model(self) -> AbstractContextManager[Any]:
        """Enter this to run the model while a compile may be under way in the background."""
        return nullcontext()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a tensor that compiled steps will update in place."""
        return torch.zeros(shape, dtype=dtype).to(self.device)

    def clear(self, tensor: Tensor) -> None:
        """Set a tensor from `zeros` to zero again. Programs that have been compiled for it must keep working."""
        tensor.zero_()

    def was_updated_in_place(self, tensor: Tensor, earlier: Tensor) -> bool:
        """Whether a step wrote `tensor` in place. `earlier` is its `.data` from before the step."""
        return tensor.data_ptr() == earlier.data_ptr()

    def start_fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Return a function that gives `tensor` on the host, without waiting for steps that are launched later."""
        return tensor.cpu

    # Compiling

    def why_no_compiler(self) -> str | None:
        """A notice for the user if nothing can be compiled on this host."""
        if self.compiler == "inductor" and not toolchain.has_python_headers():
            return f"Python.h is missing, so the model runs eagerly. To make it faster: {toolchain.INSTALL_HEADERS}"
        return None

    def compile(self, function: _Function, **options: Any) -> _Function:
        return cast(_Function, torch.compile(function, backend=self.compiler, fullgraph=True, dynamic=False, **options))

    def compile_plain_step(self, step: StepSpec) -> Compilation:
        """Begin to compile a step with torch.compile alone."""
        return Compilation(lambda: self.compile(step.run))

    def compile_fast_step(self, step: StepSpec, group: ControlGroup) -> Compilation:
        """Begin to compile a step with every optimization that this backend has."""
        raise NotImplementedError

    def wait_for_cache_writes(self) -> None:
        """Wait until the compile cache on disk holds the steps that have been compiled."""

    # Readings

    def program_compile_seconds(self) -> list[float]:
        """How long each program below Dynamo took to compile so far. One that came from a disk cache took zero."""
        return []

    def memory(self) -> tuple[int | None, int | None]:
        """The bytes in use and in all, or None for what the device does not report."""
        if self.device.type == self.device_type:
            with suppress(RuntimeError):
                free, total = torch.accelerator.get_memory_info(self.device.index)
                if total:
                    return total - free, total
        return None, None

    def with_duty_cycles(self, readings: list[RankReading]) -> list[RankReading]:
        """Add how busy each chip has been, where the device reports that."""
        return readings
