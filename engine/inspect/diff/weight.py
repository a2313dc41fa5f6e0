"""A weight that is read in blocks of rows, whether it lies in a file or is worked out from an adapter."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tpuchat.engine.inspect.stored_tensors import StoredTensor, row_ranges

ReadRows = Callable[[int, int], Tensor]  # Returns a new float64 tensor of the rows from `start` to `stop`.


@dataclass(frozen=True)
class Weight:
    """A row runs along the last axis, which keeps it short in a stack of experts. In a vector it is one value."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    open: Callable[[], ReadRows]  # Loads what reading needs, such as a LoRA's factors, for as long as the reader lives.

    @staticmethod
    def of(stored: StoredTensor) -> "Weight":
        _, columns = _as_matrix(stored.shape)

        def read_rows(start: int, stop: int) -> Tensor:
            return stored.read_range(start * columns, stop * columns).double().view(stop - start, columns)

        return Weight(stored.shape, stored.dtype, lambda: read_rows)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def blocks(self) -> Iterator[Tensor]:
        """Yield all the values in float64. Two weights with rows of the same length are split at the same places."""
        read_rows = self.open()
        for start, stop in row_ranges(_as_matrix(self.shape)):
            yield read_rows(start, stop)


def spans(start: int, stop: int, rows_each: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range of rows in a stack of matrices into each matrix's index, and the range within it."""
    for index in range(start // rows_each, (stop - 1) // rows_each + 1):
        yield index, max(start - index * rows_each, 0), min(stop - index * rows_each, rows_each)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)
