"""Expands FP8 and MXFP4 weights on the host, one tensor at a time, before a rank cuts out its shard.

transformers does it in the other order: it cuts the packed bytes and their scales, which is right only if each cut
falls between two blocks, and then expands them on the device, which compiles on a TPU. The arithmetic is still its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tpuchat.engine.loading.state_dict import LazyTensor, StateDict, copy_of

METHODS = ("fp8", "mxfp8", "mxfp4")
_ACTIVATION_SCALES = ("activation_scale", "qscale_act")  # Expanded layers do not quantize their inputs.


def expanded(state: StateDict, settings: dict[str, Any]) -> StateDict:
    """Return the state dict with each packed weight and its scales replaced by the plain weight."""
    plain = {key: tensor for key, tensor in state.items() if not key.endswith(_ACTIVATION_SCALES)}
    block = settings.get("weight_block_size") or (128, 128)
    for key, tensor in state.items():
        name = key.removesuffix("_blocks")
        if name != key and f"{name}_scales" in plain:
            plain[name] = _from_mxfp4(plain.pop(key), plain.pop(f"{name}_scales"))
        elif is_packed(tensor) and (scales := next((one for one in _scale_keys(key) if one in plain), None)):
            plain[key] = _from_fp8(tensor, plain.pop(scales), block)
    return plain


def is_packed(tensor: LazyTensor) -> bool:
    """Whether this is a matrix in FP8, or in FP4 with two values to a byte."""
    return len(tensor.shape) > 1 and tensor.dtype in ("F8_E4M3", "F8_E5M2", "I8")


def _scale_keys(key: str) -> tuple[str, ...]:
    layer = key.removesuffix(".weight")
    return f"{key}_scale_inv", f"{layer}.scale", f"{layer}.qscale_weight"


def _from_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    experts, outputs, groups, group_bytes = blocks.shape

    def read(index: Any) -> Tensor:
        # Each expert is cut as soon as it is expanded, since a whole stack of them takes gigabytes.
        wanted_experts, *within = (slice(None),) if index is ... else index
        shards = []
        for pair in zip(blocks[wanted_experts].split(1), scales[wanted_experts].split(1), strict=True):
            expert = convert_moe_packed_tensors(*pair, dtype=torch.bfloat16)  # [1, inputs, outputs], and exact.
            shards.append(copy_of(expert[:, *within]))
        return torch.cat(shards)

    return LazyTensor((experts, 2 * groups * group_bytes, outputs), "BF16", read)


def _from_fp8(packed: LazyTensor, scales: LazyTensor, block: Sequence[int]) -> LazyTensor:
    *stack, rows, stored_columns = packed.shape
    columns = 2 * stored_columns if packed.dtype == "I8" else stored_columns

    def read(index: Any) -> Tensor:
        values, factors = packed[...], scales[...]
        # transformers works out the block size from the number of scales, so a last, shorter block has to be filled up.
        grid = [math.ceil(rows / block[0]), math.ceil(columns / block[1])]
        if packed.dtype != "I8" and list(factors.shape[-2:]) == grid:
            values = F.pad(values.float(), (0, -columns % block[1], 0, -rows % block[0]))
        inputs = {"weight": values, "weight_scale_inv": factors.float() if factors.is_floating_point() else factors}
        whole: Tensor = Fp8Dequantize(None).convert(inputs)["weight"]
        return copy_of(whole[..., :rows, :columns][index])

    return LazyTensor((*stack, rows, columns), "F32", read)
