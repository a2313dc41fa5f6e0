"""Reading this rank's part of a weight that may be sharded."""

from torch import Tensor


def local(weight: Tensor) -> Tensor:
    """The very tensor that a DTensor holds on this rank, or `weight` itself. `to_local()` may return a new view."""
    return getattr(weight, "_local_tensor", weight)
