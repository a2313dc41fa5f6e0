"""Layers that keep their weights in 8 bits, with one scale for each output, and compute in the model's dtype.

The int8 tensor stays registered under the weight's usual name, so sharding and memory counts treat it like any other.
Reading the attribute gives the weight in floating point, so a model that uses it directly still gets the right values.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpuchat.engine.shards import local

Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]  # Like `multiply` below.
EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_LARGEST = 127
_ROWS_AT_ONCE = 2048  # Bounds the float32 copy of a large weight.


def quantize(weight: Tensor, input_axis: int) -> tuple[Tensor, Tensor]:
    """Return the weight in int8, and its scales, which have its dtype and a size of 1 on `input_axis`."""
    values, scales = [], []
    for part in weight.split(_ROWS_AT_ONCE if weight.ndim == 2 else 1):
        largest = part.abs().amax(input_axis, keepdim=True).float()
        scales.append((largest / _LARGEST).clamp(min=torch.finfo(weight.dtype).tiny).to(weight.dtype))
        values.append((part / scales[-1].float()).round().clamp(-_LARGEST, _LARGEST).to(torch.int8))
    return torch.cat(values), torch.cat(scales)


def multiply(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """x: [..., inputs]. weight: [outputs, inputs], in int8. scales: [outputs]."""
    if x.dtype == torch.float16:  # The sums would overflow before they were scaled.
        return F.linear(x, weight.to(x.dtype) * scales[:, None])
    return F.linear(x, weight.to(x.dtype)) * scales  # A compiler fuses the conversion into the matmul.


def stored(module: nn.Module, name: str) -> tuple[Tensor, Tensor] | None:
    """This rank's part of the int8 weight called `name`, with its scales, or None if that weight is not in int8."""
    weight, scales = module._parameters.get(name), module._buffers.get(f"{name}_scales")
    if weight is None or scales is None:
        return None
    shard = local(weight)
    return shard, scales[: len(shard)]  # The scales of a short shard may have been padded.


def _in_floating_point(name: str) -> property:
    def read(module: nn.Module) -> Tensor | None:
        if quantized := stored(module, name):
            weight, scales = quantized
            return weight.to(scales.dtype) * scales
        if name not in module._parameters:
            raise AttributeError(name)
        return module._parameters[name]  # The model is still loading.

    return property(read)


class Int8Linear(nn.Linear):
    multiply: Multiply
    weight = _in_floating_point("weight")

    def forward(self, input: Tensor) -> Tensor:
        weight, scales = stored(self, "weight")  # type: ignore[misc]
        output = self.multiply(input, weight, scales[:, 0])
        return output if self.bias is None else output + self.bias


@cache
def experts_class(own_class: Any, for_one_token: Callable[..., Tensor]) -> type[nn.Module]:
    """A subclass of a model's own class of experts. For one token, it reads and converts only the chosen experts."""

    def forward(experts: Any, hidden: Tensor, *routing: Tensor, **options: Any) -> Any:
        run = for_one_token if len(hidden) == 1 and not options else own_class.forward
        return run(experts, hidden, *routing, **options)

    weights = {name: _in_floating_point(name) for name in EXPERT_WEIGHTS}
    return type(own_class.__name__, (own_class,), {"forward": forward, **weights})
