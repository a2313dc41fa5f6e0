"""What the model runner hands to a backend to be compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

Program = Callable[[], tuple[Tensor, ...]]


class Shape(NamedTuple):
    """The sizes that one compiled program is fixed to."""

    kind: Literal["prefill", "decode", "verify"]
    tokens: int  # How many tokens it feeds to the model.
    span: int  # How many positions of the cache its attention reads.

    def __str__(self) -> str:
        return f"{self.tokens} × {self.span}"


@dataclass(frozen=True)
class StepSpec:
    """One forward pass, as a function that takes no arguments.

    As with a CUDA graph, the function works on tensors that live as long as the model does, and the caller fills in
    its inputs before each run. A step can therefore write the inputs of the next one without the host's help.
    """

    shape: Shape
    run: Program
    model: Any
    input_ids: Tensor  # [1, tokens]
    position: Tensor  # [], the position of the first of `input_ids`.
    constants: list[Tensor]  # What else it only reads, besides the weights.
    kv_buffers: list[Tensor]  # The keys and values. They are large, and it writes only a few of their rows.
    state: list[Tensor]  # The small tensors that it rewrites for the next step.
    scratch: list[Tensor]  # Tensors that it fills before it reads them, and that mean nothing afterwards.


class Compilation(NamedTuple):
    """A step on its way to becoming a program, in three stages.

    1. `trace` is launched once, like a step.
    2. `compile` is called in another thread, while the engine serves replies. It must not launch anything.
    3. `finish` returns the program.

    A backend that cannot compile in the background gives only `finish`, and its program compiles when it first runs.
    """

    finish: Callable[[], Program]
    trace: Program | None = None
    compile: Callable[[], None] | None = None


class ProgramRejected(Exception):
    """A program could not be built or gave wrong results. In a group, every rank raises this at the same point."""
