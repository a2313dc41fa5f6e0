"""Our attention kernel, registered as one of transformers' attention implementations."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tpuchat.engine.backends.cpu import kernels

_NAME = "tpuchat_sdpa"
_MOST_TOKENS = 8  # With more new tokens than this, torch's own kernel is faster.


def install(model: Any) -> None:
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_NAME)


def uninstall(model: Any) -> None:
    if model.config._attn_implementation == _NAME:
        model.set_attn_implementation("sdpa")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    has_extras = options.get("softcap") is not None or options.get("position_bias") is not None
    if has_extras or attention_mask is None or not _kernel_takes(query, key, value, attention_mask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    queries = query.transpose(1, 2).contiguous()
    return torch.ops.tpuchat.attention.default(queries, key, value, attention_mask.contiguous(), scaling), None


def _kernel_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    batch, _, tokens, head_size = query.shape
    sizes_fit = batch == 1 and tokens <= _MOST_TOKENS and head_size % 16 == 0 and key.shape == value.shape
    mask_fits = mask.dtype == torch.bool and mask.shape == (1, 1, tokens, key.shape[2])
    in_float32 = query.dtype == key.dtype == value.dtype == torch.float32
    return kernels.loaded and sizes_fit and mask_fits and in_float32 and kernels.rows_are_dense(key, value)


def _mask(*args: Any, **kwargs: Any) -> Any:
    """Always build the mask. transformers would leave it out at position 0, and the layer would compile again."""
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False})


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
