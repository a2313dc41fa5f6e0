"""The statistics of one loaded tensor, over all the ranks that hold a part of it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends import int8
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.loading import wrappers
from tpuchat.engine.shards import local
from tpuchat.errors import Failure, nearest
from tpuchat.protocol.queries import TensorStats

BINS = 40
_SLICE = 2**22  # Values are converted to float64 this many at a time.


def find_tensor(model: Any, name: str) -> str:
    """Find a loaded tensor by its name in the checkpoint, which may have other prefixes."""
    names = list(model.state_dict())
    parts = wrappers.bare_name(name).split(".")
    for first in range(len(parts) - 1):
        ending = "." + ".".join(parts[first:])
        if len(matches := [own for own in names if f".{own}".replace(".base_layer", "").endswith(ending)]) == 1:
            return str(matches[0])
    fix = nearest(name, names, "Choose another tensor.")
    raise Failure(f"The loaded model has no tensor {name}; transformers may have fused it.", fix)


def measure(model: Any, name: str, group: ControlGroup) -> TensorStats:
    """Measure on the host, so that nothing compiles. Every rank must call this."""
    path, _, own_name = name.rpartition(".")
    values = _own_values(model.state_dict()[name], group)
    if len(values) and (quantized := int8.stored(model.get_submodule(path), own_name)):
        weight, scales = quantized
        values = (values.view(weight.shape) * scales.cpu().float()).flatten()

    def finite_slices() -> Iterator[Tensor]:
        return (finite for part in values.split(_SLICE) if len(finite := part[part.isfinite()].double()))

    finite_count, total, low, high = 0, 0.0, math.inf, -math.inf
    for part in finite_slices():
        finite_count, total = finite_count + len(part), total + float(part.sum())
        low, high = min(low, float(part.min())), max(high, float(part.max()))
    by_rank = group.gather([len(values), int(values.isnan().sum()), finite_count, total, low, high])
    counts, nan_counts, finite_counts, totals, lows, highs = zip(*by_rank, strict=True)
    count, nans, finite_count = int(sum(counts)), int(sum(nan_counts)), int(sum(finite_counts))
    low, high, mean = (min(lows), max(highs), sum(totals) / finite_count) if finite_count else (0.0, 0.0, 0.0)

    # The histogram and the deviation take a second pass, since they need the range and the mean of all ranks.
    bins, squares = torch.zeros(BINS, dtype=torch.float64), 0.0
    for part in finite_slices():
        bins += part.histc(BINS, low, high)
        squares += float(((part - mean) ** 2).sum())
    *histogram, all_squares = map(sum, zip(*group.gather([*bins.tolist(), squares]), strict=True))
    return TensorStats(
        count=count,
        nans=nans,
        infinities=count - finite_count - nans,
        min=low,
        max=high,
        mean=mean,
        deviation=math.sqrt(all_squares / max(finite_count, 1)),
        histogram=[int(height) for height in histogram],
    )


def _own_values(tensor: Tensor, group: ControlGroup) -> Tensor:
    """The values that this rank counts. Of the ranks that hold the same ones, only the first does."""
    is_first = group.is_rank_zero
    if mesh := getattr(tensor, "device_mesh", None):
        axes = zip(tensor.placements, mesh.get_coordinate(), strict=True)  # type: ignore[attr-defined]
        is_first = all(index == 0 for placement, index in axes if placement.is_replicate())
    return local(tensor).cpu().flatten() if is_first else torch.empty(0)
