"""Compiling one decoder layer and running it for all, which takes a fraction of compiling the whole model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tpuchat.engine.backends.base import Policy
from tpuchat.engine.backends.cpu import kernels, replay
from tpuchat.engine.runtime.kv_cache import ChatCache
from tpuchat.engine.runtime.model_runner import Step

_ATTENTION = "tpuchat_sdpa"
_KERNEL_TOKENS = 8


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
    batch, _, tokens, size = q.shape
    plain = kwargs.get("softcap") is None and kwargs.get("position_bias") is None and k.shape == v.shape
    fits = kernels.loaded and batch == 1 and tokens <= _KERNEL_TOKENS and size % 16 == 0
    masked = mask is not None and mask.dtype == torch.bool and mask.shape == (1, 1, tokens, k.shape[2])
    if plain and fits and masked and kernels.rows_are_dense(k, v) and q.dtype == k.dtype == v.dtype == torch.float32:
        scale = kwargs.get("scaling") or size**-0.5
        assert mask is not None
        return torch.ops.tpuchat.attention.default(q.transpose(1, 2).contiguous(), k, v, mask.contiguous(), scale), None
    return sdpa_attention_forward(module, q, k, v, mask, **kwargs)


def _mask(*args: Any, **kwargs: Any) -> Any:
    """Always a tensor: transformers would leave it out at position 0, and the compiled layer guards on that."""
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False})


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, _mask)


class _LayerCache:
    """One layer's view of the cache. It ignores the index that it is given, or Dynamo would guard on it."""

    span: int

    def __init__(self, layer: Any, index: int) -> None:
        self._layer = layer
        self.layers = {index: layer}  # For models that reach in. Reaching for another layer's fails the self-check.

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._layer.update(keys, values)
        return keys[:, :, : self.span], values[:, :, : self.span]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._layer.conv_states[state_idx]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._layer.recurrent_states[state_idx]

    def update_conv_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        return self._layer.update_conv_state(states, state_idx, **kwargs)

    def update_recurrent_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        return self._layer.update_recurrent_state(states, state_idx, **kwargs)

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        self._layer.increase_count(state_idx)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._layer.get_seq_length()

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return True

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0


def _run_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class _Router:
    """Stands in for the layers' forward methods, and sends them through `run`."""

    def __init__(self, layers: nn.ModuleList, cache: ChatCache) -> None:
        self.layers = layers
        self.run: Callable[..., Any] = _run_layer
        self._shared = cache.for_model
        for index, layer in enumerate(layers):
            layer.forward = self._forward_of(layer, _LayerCache(self._shared.layers[index], index))

    def _forward_of(self, layer: nn.Module, own: _LayerCache) -> Callable[..., Any]:
        def swap(value: Any) -> Any:
            return own if value is self._shared else value

        def forward(*args: Any, **kwargs: Any) -> Any:
            own.span = self._shared.span
            return self.run(layer, *map(swap, args), **{name: swap(value) for name, value in kwargs.items()})

        return forward


def decoder_layers(model: Any) -> nn.ModuleList | None:
    count = model.config.get_text_config().num_hidden_layers
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == count), None)


def install(model: Any, cache: ChatCache) -> None:
    """From here on eager steps take the same route as compiled ones, so the self-check covers both."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_ATTENTION)
    cache.for_model.span = 0
    layers = decoder_layers(model)
    if layers is not None and len(layers) == len(cache.for_model.layers):
        model.tpuchat_router = _Router(layers, cache)


def uninstall(model: Any) -> None:
    if model.config._attn_implementation == _ATTENTION:
        model.set_attn_implementation("sdpa")
    if router := vars(model).pop("tpuchat_router", None):
        for layer in router.layers:
            del layer.forward


def compiled(step: Step, model: Any, policy: Policy, may_replay: bool) -> Step:
    """`may_replay`: whether a step can be run again without harm, as recording and checking a replay take."""
    router: _Router | None = getattr(model, "tpuchat_router", None)
    if router is None:
        return policy.compile(step)
    run_compiled = torch.compile(_run_layer, backend=replay.recordable(policy.backend), fullgraph=True, dynamic=False)

    def through(run: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
        router.run = run
        try:
            return step(*arguments)
        finally:
            router.run = _run_layer

    return replay.Replayed(through, run_compiled) if may_replay else partial(through, run_compiled)
