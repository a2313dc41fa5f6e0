"""Measures how one weight differs from another, in one pass over both."""

import math
from itertools import zip_longest

import torch
from msgspec.structs import replace
from torch import Tensor

from tpuchat.engine.inspect.diff.weight import Weight
from tpuchat.protocol.diff import TensorChange, ratio


def describe(name: str, before: Weight, after: Weight) -> TensorChange:
    """Return what can be said without reading any values."""
    return TensorChange(
        name=name,
        before_shape=before.shape,
        after_shape=after.shape,
        before_dtype=str(before.dtype).removeprefix("torch."),
        after_dtype=str(after.dtype).removeprefix("torch."),
    )


def measure(name: str, before: Weight, after: Weight) -> TensorChange:
    """Compare the rows that both weights have. Rows that only one has are searched for NaNs too."""
    before_squares = after_squares = difference_squares = largest = 0.0
    compared = changed = before_non_finite = after_non_finite = 0
    for old, new in zip_longest(before.blocks(), after.blocks(), fillvalue=torch.empty(0, dtype=torch.float64)):
        before_non_finite += _count_non_finite(old)
        after_non_finite += _count_non_finite(new)
        if not (shared := min(old.numel(), new.numel())):
            continue
        old, new = old.flatten()[:shared], new.flatten()[:shared]
        before_squares += float(old @ old)
        after_squares += float(new @ new)
        difference = new.sub_(old)
        difference_squares += float(difference @ difference)
        largest = max(largest, float(difference.abs_().amax()))
        compared += shared
        changed += int(difference.count_nonzero())
    change = replace(describe(name, before, after), compared_values=compared, changed_values=changed)
    if before_non_finite or after_non_finite:
        return replace(change, before_non_finite=before_non_finite, after_non_finite=after_non_finite)
    difference_norm, before_norm = math.sqrt(difference_squares), math.sqrt(before_squares)
    return replace(
        change,
        relative_change=ratio(difference_norm, before_norm),
        difference_norm=difference_norm,
        before_norm=before_norm,
        after_norm=math.sqrt(after_squares),
        max_difference=largest,
    )


def _count_non_finite(values: Tensor) -> int:
    """A finite sum rules them all out, and is several times faster than looking at each value."""
    return 0 if math.isfinite(values.sum()) else int((~values.isfinite()).sum())
