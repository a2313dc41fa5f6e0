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
    if _text_implementation(model) == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_swap_implementation(model.config, "sdpa", _NAME))


def uninstall(model: Any) -> None:
    if _text_implementation(model) == _NAME:
        model.set_attn_implementation(_swap_implementation(model.config, _NAME, "sdpa"))


def _text_implementation(model: Any) -> str:
    name: str = model.config.get_text_config()._attn_implementation
    return name


def _swap_implementation(config: Any, old: str, new: str) -> dict[str, Any]:
    """Return the argument for `set_attn_implementation` that changes `old` to `new`, in sub-configs too.

    The key "" means the config itself. Other implementations are kept, since some vision towers can only be eager.
    """
    parts = {
        name: _swap_implementation(part, old, new) for name in config.sub_configs if (part := getattr(config, name))
    }
    return parts | {"": new if config._attn_implementation == old else config._attn_implementation}


def serves(model: Any, cache: Any) -> bool:
    """Whether every layer's decode step will go through our kernel."""
    if not kernels.loaded or _text_implementation(model) != _NAME:
        return False
    has_softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None) is not None
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return not has_softcap and all(_kernel_takes_cache(layer.keys, layer.values) for layer in layers)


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
    batch, _, tokens, _ = query.shape
    query_fits = batch == 1 and tokens <= _MOST_TOKENS and query.dtype == torch.float32
    mask_fits = mask.dtype == torch.bool and mask.shape == (1, 1, tokens, key.shape[2])
    return kernels.loaded and query_fits and mask_fits and _kernel_takes_cache(key, value)


def _kernel_takes_cache(keys: Tensor, values: Tensor) -> bool:
    sizes_fit = keys.shape[3] % 16 == 0 and keys.shape == values.shape
    return sizes_fit and keys.dtype == values.dtype == torch.float32 and kernels.rows_are_dense(keys, values)


def _mask(*args: Any, **kwargs: Any) -> Any:
    """With a static cache, always build the mask. Leaving it out at position 0 would compile the layer again.

    A long pass with no cache, as in scoring, is better off without one: torch then skips the masked half.
    """
    if kwargs["q_length"] > _MOST_TOKENS and isinstance(kwargs.get("q_offset"), int):
        return sdpa_mask(*args, **kwargs)
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False})


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
