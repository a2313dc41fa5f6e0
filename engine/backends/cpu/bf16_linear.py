"""Layers that store bfloat16 weights and compute in float32.

They give the results of the float32 model, and read half as many bytes.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpuchat.engine.backends.cpu import kernels

_ROWS_AT_ONCE = 8192  # Bounds the float32 copy of an output layer.
_MAX_FLOAT32_SHARE = 0.25  # Of the parameters.


class BF16Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        x = input.float()
        if kernels.loaded:
            out: Tensor = torch.ops.tpuchat.linear.default(x.contiguous(), self.weight.contiguous())
        else:
            parts = [F.linear(x, rows.float()) for rows in self.weight.split(_ROWS_AT_ONCE)]
            out = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return out if self.bias is None else out + self.bias


class BF16Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight).float()


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: BF16Linear, nn.Embedding: BF16Embedding}


def widen(model: Any, read_directly: Collection[nn.Module]) -> bool:
    """Convert the model in place. Returns False if too much of it, such as its experts, would be stored in float32."""

    def stays_bfloat16(module: nn.Module, name: str) -> bool:
        is_replaceable = name == "weight" and type(module) in _REPLACEMENTS and module not in read_directly
        return is_replaceable and module.get_parameter(name).dtype == torch.bfloat16

    owned = [
        (module, name, weight) for module in model.modules() for name, weight in module.named_parameters("", False)
    ]
    kept = {weight for module, name, weight in owned if stays_bfloat16(module, name) or weight.dtype == torch.int8}
    if sum(weight.numel() for weight in kept) < (1 - _MAX_FLOAT32_SHARE) * model.num_parameters():
        return False
    for module, name, weight in owned:
        if stays_bfloat16(module, name):
            module.__class__ = _REPLACEMENTS[type(module)]
        elif weight.is_floating_point():
            setattr(module, name, nn.Parameter(weight.float(), requires_grad=False))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype == torch.bfloat16:
                setattr(module, name, buffer.float())
    return True
