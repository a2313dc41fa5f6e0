"""Finding out why a model's output is NaN or infinite."""

from typing import Any

from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.shards import local
from tpuchat.errors import SEE_ACTIVATIONS, Failure


class NonFiniteOutput(Failure):
    def __init__(self, weight: str | None = None) -> None:
        if weight:
            cause = f"The model's output is not a number, because its weight {weight} holds NaN or infinity."
            fix = "Load another checkpoint. `tpuchat check` lists such weights."
            super().__init__(cause, f"{fix} {SEE_ACTIVATIONS}")
        else:
            fix = f"{SEE_ACTIVATIONS} If it is an overflow, try --dtype float32. /restart empties the cache."
            super().__init__("The model's output is not a number (NaN or infinity).", fix)


def first_non_finite_weight(model: Any, group: ControlGroup) -> str | None:
    """The name of the first weight that holds NaN or infinity on any rank. Every rank of `group` must call this."""
    # A weight in int8 passes its NaNs on to its scales.
    scales = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("_scales")]
    weights = [*model.named_parameters(), *scales]
    is_finite = (local(weight).cpu().float().isfinite().all() for _, weight in weights)  # The host compiles nothing.
    own_first = next((index for index, finite in enumerate(is_finite) if not finite), len(weights))
    first = int(min(index for (index,) in group.gather([own_first])))
    return weights[first][0].removesuffix("_scales") if first < len(weights) else None
