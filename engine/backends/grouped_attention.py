"""Attention for one new token or a few, which reads each cached key and value once.

Under torch.compile, transformers repeats the keys and values for every query head, and a TPU's flash attention pads
the queries to 128 rows. Here the query heads that share a KV head become the rows of one plain matmul instead.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tpuchat.engine.backends.overriding import overridden

# The arguments that `grouped_attention` applies, then those that the mask already covers or that change nothing.
_APPLIED = {"scaling", "softcap", "s_aux"}
_IRRELEVANT = {"dropout", "is_causal", "output_attentions", "position_ids", "sliding_window", "use_cache"}
_MASKED_SCORE = -1e30
_MOST_TOKENS = 8


def grouped_attention(
    query: Tensor,  # [batch, heads, tokens, key size]
    key: Tensor,  # [batch, kv_heads, span, key size]
    value: Tensor,  # [batch, kv_heads, span, value size]
    mask: Tensor,  # [batch, 1, tokens, span], either True where visible or a bias to add.
    scaling: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,  # [heads], a score for each head that takes part in the softmax but has no value.
) -> Tensor:
    """Return the attention's output as [batch, tokens, heads, value size]."""
    batch, heads, tokens, key_size = query.shape
    kv_heads, group = key.shape[1], heads // key.shape[1]
    if tokens > 1:  # The rows of the matmul run through the tokens of one head, then those of the next.
        mask = mask.repeat(1, 1, group, 1)
        sinks = None if sinks is None else sinks.reshape(-1, 1).expand(-1, tokens)
    grouped_query = query.reshape(batch, kv_heads, group * tokens, key_size)
    scores = (grouped_query @ key.transpose(2, 3)).float() * scaling  # [batch, kv_heads, group * tokens, span]
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = torch.where(mask, scores, _MASKED_SCORE) if mask.dtype == torch.bool else scores + mask

    # The softmax is divided by its total only after the values are mixed, which saves a pass over the scores.
    highest = scores.amax(-1, keepdim=True)
    weights = (scores - highest).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks.float().reshape(1, kv_heads, -1, 1) - highest).exp()
    mixed = (weights.to(value.dtype) @ value) / total
    return mixed.to(value.dtype).reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous()


class GroupedAttention:
    """Stands in for a model's attention function, and hands back every call that it cannot do exactly."""

    def __init__(self, model: Any) -> None:
        self._name = model.config.get_text_config()._attn_implementation
        self._own = _own_attention(model, self._name)

    def installed(self) -> AbstractContextManager[None]:
        """Take the place of the model's function under its own name, so that the model still builds its own masks."""
        return overridden(ALL_ATTENTION_FUNCTIONS, self._name, self) if self._own else nullcontext()

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        assert self._own
        given = {name for name, option in options.items() if option is not None}
        tokens, span = query.shape[2], key.shape[2]
        has_shared_mask = isinstance(attention_mask, Tensor) and attention_mask.shape[1:] == (1, tokens, span)
        if tokens > _MOST_TOKENS or not has_shared_mask or given - _APPLIED - _IRRELEVANT:
            return self._own(module, query, key, value, attention_mask, **options)
        scaling = options.get("scaling") or query.shape[-1] ** -0.5
        softcap, sinks = options.get("softcap"), options.get("s_aux")
        return grouped_attention(query, key, value, attention_mask, scaling, softcap, sinks), None


def _own_attention(model: Any, name: str) -> Callable[..., Any] | None:
    """The attention function that the model uses, or None if it may do things that its arguments do not show."""
    if name == "sdpa":
        own: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS["sdpa"]
        return own
    # Each model has its own eager function. Only a "backend compatible" one promises to pass all that it needs.
    if name == "eager" and model.is_backend_compatible():
        return getattr(inspect.getmodule(type(model.get_decoder())), "eager_attention_forward", None)
    return None
