"""Estimating a program's time by following libtpu's schedule with two resources: the core, and HBM.

The core runs one operation at a time. HBM serves one transfer at a time, at the data sheet's bandwidth, and can
prefetch for a later operation while the core works. Launches and links between chips are left out.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from benchmarks.tpu_cost import hlo, op_cost
from benchmarks.tpu_cost.hlo import Operation

_TRANSFER_LATENCY_CYCLES = 600
_SMALLEST_TIMED_TRANSFER = 4096  # Bytes.


@dataclass
class Estimate:
    seconds: float = 0.0
    hbm_bytes: float = 0.0
    seconds_by_operation: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    unmodelled: Counter[str] = field(default_factory=Counter)  # Operations that count only for their HBM traffic.

    def extended(self, other: "Estimate", share: float) -> "Estimate":
        """The estimate on the line from this one to `other`, where a `share` of 1 is `other` and more lies beyond."""

        def along(start: float, end: float) -> float:
            return start + share * (end - start)

        own = self.seconds_by_operation
        by_operation = {
            label: along(own.get(label, 0), seconds) for label, seconds in other.seconds_by_operation.items()
        }
        seconds, hbm_bytes = along(self.seconds, other.seconds), along(self.hbm_bytes, other.hbm_bytes)
        return Estimate(seconds, hbm_bytes, by_operation, other.unmodelled)


def estimate(hlo_text: str, chip: op_cost.Chip) -> Estimate:
    timeline = _Timeline(chip)
    timeline.run(hlo.parse(hlo_text))
    return timeline.result


class _Timeline:
    def __init__(self, chip: op_cost.Chip) -> None:
        self.result = Estimate()  # Its `seconds` is the core's clock.
        self._chip = chip
        self._hbm_free_at = 0.0

    def run(self, operations: list[Operation]) -> None:
        transfer_ends: dict[str, float] = {}  # For the transfers that have been started in the background.
        for op in operations:
            started_by = op.operand_names[0] if op.operand_names else None
            if _is_free(op):
                continue
            if op.opcode == "while":
                for _ in range(self._trip_count(op)):
                    self.run(op.called("body"))
            elif op.opcode == "call":
                self.run(op.called("to_apply"))
            elif op.opcode == "copy-start" or (op.opcode == "async-start" and op.name.startswith(("slice", "gather"))):
                # Its outputs repeat its operands, and then give the result.
                transfer_ends[op.name] = self._transfer(op.outputs[len(op.operand_names)].bytes)
            elif op.opcode == "async-update" and started_by in transfer_ends:
                transfer_ends[op.name] = transfer_ends[started_by]
            elif op.opcode.endswith("-done") and started_by in transfer_ends:
                label = f"write-back {_plain_shape(op)}" if op.outputs[0].in_hbm else "prefetch"
                self._advance(transfer_ends[started_by], f"wait for {label}")
            else:
                self._compute(op)

    def _compute(self, op: Operation) -> None:
        cycles, is_modelled = op_cost.cycles(op, self._chip)
        if not is_modelled:
            self.result.unmodelled[op.attribute(r'target="(\w+)"') or op.opcode] += 1
        ends_at = max(self.result.seconds + cycles / self._chip.hertz, self._transfer(op_cost.hbm_bytes(op)))
        name = "attention kernel" if "tpu_custom_call" in op.attributes else re.sub(r"[.\d]+$", "", op.name)
        self._advance(ends_at, f"{name} {_plain_shape(op)}")

    def _transfer(self, size: float) -> float:
        """Queue a transfer on HBM, and return when it will end."""
        self.result.hbm_bytes += size
        if size < _SMALLEST_TIMED_TRANSFER:
            return self.result.seconds
        self._hbm_free_at = max(self._hbm_free_at, self.result.seconds) + size / self._chip.bytes_per_second
        return self._hbm_free_at + _TRANSFER_LATENCY_CYCLES / self._chip.hertz

    def _advance(self, moment: float, label: str) -> None:
        if moment > self.result.seconds:
            self.result.seconds_by_operation[label] += moment - self.result.seconds
            self.result.seconds = moment

    def _trip_count(self, loop: Operation) -> int:
        if known := loop.attribute(r'known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        limits = [op.inside for op in loop.called("condition") if op.opcode == "constant"]
        if len(limits) == 1 and limits[0].isdigit():
            return int(limits[0])
        self.result.unmodelled["a loop of unknown length"] += 1
        return 1


def _is_free(op: Operation) -> bool:
    """Whether the operation is only bookkeeping, or works only on scalars, which live in memory space 6."""
    is_bookkeeping = op.opcode in op_cost.FREE or re.search("AllocateBuffer|Assume|ConcatBitcast", op.attributes)
    return bool(is_bookkeeping) or "S(6)" in op.shape


def _plain_shape(op: Operation) -> str:
    return re.sub(r"\{[^}]*\}", "", op.shape)[:48]
