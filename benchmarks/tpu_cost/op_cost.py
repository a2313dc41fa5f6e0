"""Estimating one operation: the bytes that it moves to and from HBM, and the cycles that it takes the core.

The constants were fitted to libtpu's simulator of its own machine code. They describe the chip and the compiler, so
they must never be tuned to make a program look better.
"""

import math
import re
from typing import NamedTuple

from benchmarks.tpu_cost.hlo import Operation
from tpuchat.chips import GENERATIONS


class Chip(NamedTuple):
    bytes_per_second: float
    flops: float
    hertz: float
    matmul_scale: float  # Makes libtpu's cycles for a matmul that only streams its weights equal bytes / bandwidth.
    flash_scores_per_cycle: float


CHIPS = {
    "v6e": Chip(GENERATIONS["v6e"].bytes_per_second, 918e12, 1.75e9, 0.83, 182),
    "v5e": Chip(GENERATIONS["v5e"].bytes_per_second, 197e12, 1.5e9, 0.71, 154),
}
FREE = {"after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "partition-id", "tuple"}
_SLICES = {"dynamic-slice", "gather", "slice"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # With the index of the operand that holds the new values.
_VIEWS = {"bitcast", "reshape", "transpose"}

_START_UP_CYCLES = 450  # Of any operation.
_VECTOR_ELEMENTS = 1024
_CYCLES_PER_VECTOR = 0.5
_SORT_CYCLES_PER_VECTOR_STAGE = 4.15
_BEST_SHARE_OF_PEAK_FLOPS = 0.89
_WIDENING_WORK = {"s4": 1.5, "s8": 1.5, "f8": 3.9}  # Vector operations to convert from a narrow type.


def hbm_bytes(op: Operation) -> float:
    read = sum(_bytes_read(op, index, array.bytes) for index, array in enumerate(op.inputs) if array.in_hbm)
    # An output that is an update in place costs only the new values. It is told from other outputs by its size.
    updates = (part.inputs for part in op.parts() if part.opcode in _UPDATES)
    in_place = {whole.bytes: max(array.bytes for array in rest) for whole, *rest in updates}
    return read + sum(in_place.get(array.bytes, array.bytes) for array in op.outputs if array.in_hbm)


def _bytes_read(op: Operation, index: int, size: float, in_fusion: bool = False) -> float:
    """How many of the `size` bytes of an operand `op` reads: a part if it slices it, and none if it updates it."""
    if index == 0 and op.opcode in _SLICES:
        return min(size, op.outputs[0].bytes)
    if index == 0 and op.opcode in _UPDATES:
        return 0
    if op.opcode == "fusion":
        op = next(inner for inner in op.called() if (inner.opcode, inner.inside) == ("parameter", str(index)))
    elif not (in_fusion and op.opcode in _VIEWS):
        return size
    by_user = [_bytes_read(user, its_index, size, in_fusion=True) for user, its_index in op.users()]
    return min(size, sum(by_user)) if by_user else size


def cycles(op: Operation, chip: Chip) -> tuple[float, bool]:
    """Return the core's cycles, and whether we have a model of the operation. If not, only its start is counted."""
    work = _working_cycles(op, chip)
    return _START_UP_CYCLES + (work or 0), work is not None


def _working_cycles(op: Operation, chip: Chip) -> float | None:
    if flops := sum(_matmul_flops(part) for part in op.parts() if part.opcode == "convolution"):
        libtpus_cycles = int(op.attribute(r'"estimated_cycles":"(\d+)"') or 0)
        return max(libtpus_cycles * chip.matmul_scale, flops / chip.flops / _BEST_SHARE_OF_PEAK_FLOPS * chip.hertz)
    if "tpu_custom_call" in op.attributes:
        queries, keys = (array.dims for array in op.inputs[:2])
        is_flash_attention = len(queries) == len(keys) == 4
        return math.prod(queries[:3]) * keys[2] / chip.flash_scores_per_cycle if is_flash_attention else None
    if op.opcode == "sort":  # A bitonic network.
        depth = math.ceil(math.log2(op.outputs[0].dims[int(op.attribute(r"dimensions=\{(\d+)") or 0)]))
        vectors = math.ceil(op.outputs[0].elements / _VECTOR_ELEMENTS) * len(op.inputs)
        return vectors * depth * (depth + 1) / 2 * _SORT_CYCLES_PER_VECTOR_STAGE
    is_collective = re.match("all-|collective|reduce-scatter", op.opcode)
    if is_collective or (op.opcode == "custom-call" and "X64" not in op.attributes):
        return None
    elements = sum(_elements_worked_on(part, is_fused=part is not op) for part in op.parts())
    return elements / _VECTOR_ELEMENTS * _CYCLES_PER_VECTOR


def _matmul_flops(op: Operation) -> int:
    """XLA writes every matmul as a convolution. A plain window is summed over, and any other stands for a batch."""
    kernel_labels = op.attribute(r"dim_labels=\w+_(\w+)->") or ""
    plain_window = op.attribute(r"window=\{size=([\dx]+)\}") or "1"
    summed = op.inputs[1].dims[kernel_labels.index("i")] * math.prod(map(int, plain_window.split("x")))
    return 2 * op.outputs[0].elements * summed


def _elements_worked_on(op: Operation, is_fused: bool) -> float:
    if op.opcode in _UPDATES:
        return op.inputs[_UPDATES[op.opcode]].elements
    if op.opcode == "convert" and (widening := _WIDENING_WORK.get(op.inputs[0].dtype[:2])):
        return op.outputs[0].elements * widening
    if is_fused and op.opcode in FREE | {"broadcast", "convert"}:
        return 0
    return (op.inputs if op.opcode == "reduce" else op.outputs)[0].elements
