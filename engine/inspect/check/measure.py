"""Measures a stored tensor in one pass, a chunk at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tpuchat.engine.inspect.check import roles
from tpuchat.engine.inspect.stored_tensors import StoredTensor

_SAMPLE = 4096  # `typical` is estimated from about this many values.
_E8M0_NAN = 255  # MXFP4 stores each scale as a bare exponent in a byte.


@dataclass(frozen=True)
class ValueStats:
    """What is known of a tensor's values. Apart from the two counts, NaNs and infinities are taken as zero."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nans: int
    infinities: int
    low: float
    high: float
    rms: float
    typical: float  # The 90th percentile of the magnitudes that are not zero.
    row_peaks: Tensor | None  # The largest magnitude in each row, if that was asked for.
    zero_rows: int  # Along the first axis, so in a stack of experts these are whole experts.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1

    @property
    def is_norm(self) -> bool:
        return bool(roles.NORM.search(self.name)) and not self.is_matrix


def measure(tensor: StoredTensor, keep_rows: bool, on_elements: Callable[[int], None]) -> ValueStats:
    """`on_elements` is told how many more elements have been read. The tensor must not be empty."""
    nans = infinities = start = 0
    low, high, squares = math.inf, -math.inf, 0.0
    row_length = tensor.row_length if len(tensor.shape) > 1 else tensor.elements
    row_peaks = torch.zeros(tensor.elements // row_length, dtype=torch.float64)
    stride = tensor.elements // _SAMPLE | 1  # It is odd, so that it does not keep to the same columns.
    sample = torch.empty(math.ceil(tensor.elements / stride), dtype=torch.float64)
    for chunk in tensor.chunks():
        values = chunk.abs().double() if chunk.is_complex() else chunk.double()
        if chunk.dtype == torch.uint8 and tensor.name.endswith("_scales"):
            values[chunk == _E8M0_NAN] = math.nan
        if not math.isfinite(chunk_squares := float(values @ values)):
            nans += int(values.isnan().sum())
            infinities += int(values.isinf().sum())
            values = values.nan_to_num(0, 0, 0)
            chunk_squares = float(values @ values)
        chunk_low, chunk_high = values.aminmax()
        low, high, squares = min(low, float(chunk_low)), max(high, float(chunk_high)), squares + chunk_squares
        magnitudes = values.abs_()
        _update_row_peaks(row_peaks, magnitudes, start, row_length)
        picked = magnitudes[-start % stride :: stride]
        sample[math.ceil(start / stride) :][: len(picked)] = picked
        start += len(chunk)
        on_elements(len(chunk))
    sample = sample[sample > 0]
    return ValueStats(
        name=tensor.name,
        shape=tensor.shape,
        dtype=tensor.dtype,
        nans=nans,
        infinities=infinities,
        low=low,
        high=high,
        rms=math.sqrt(squares / tensor.elements),
        typical=float(sample.quantile(0.9, interpolation="lower")) if len(sample) else 0.0,
        row_peaks=row_peaks if keep_rows else None,
        zero_rows=int((row_peaks == 0).sum()),
    )


def _update_row_peaks(row_peaks: Tensor, magnitudes: Tensor, start: int, row_length: int) -> None:
    """Take in a chunk that begins at element `start`. It may begin and end in the middle of a row."""
    head = min(-start % row_length, len(magnitudes))
    whole_rows, tail = divmod(len(magnitudes) - head, row_length)
    row = start // row_length
    for part, rows in zip(magnitudes.split([head, whole_rows * row_length, tail]), (1, whole_rows, 1), strict=True):
        if len(part):
            row_peaks[row : row + rows].clamp_(min=part.view(rows, -1).amax(1))
            row += rows
