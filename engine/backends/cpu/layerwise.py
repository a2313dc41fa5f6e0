"""Compiling one decoder layer and running it for all layers, which is far quicker than compiling the whole model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tpuchat.engine.backends.cpu import attention, background
from tpuchat.engine.backends.step import Program
from tpuchat.engine.decoder_layers import decoder_layers

RunLayer = Callable[..., Any]  # Takes a layer, then the arguments of its forward method.
_ROUTER = "tpuchat_router"  # The attribute of a model that holds its LayerRouter.
_beneath_dynamo: list[AbstractContextManager[Any]] = [nullcontext()]


class _LayerCache:
    """One layer's view of the cache. It ignores the layer's index, or Dynamo would compile again for each index."""

    span: int

    def __init__(self, layer: Any, index: int) -> None:
        self._layer = layer
        self.layers = {index: layer}  # Some models read this directly.

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._layer.update(keys, values)
        return keys[:, :, : self.span], values[:, :, : self.span]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Any:
        return self._layer.compression_tails.get(name)

    def update_compressed_states(self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return self._layer.update_compressed_states(states, *args, **kwargs)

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

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self._layer.get_seq_length() + 0  # A copy, which `update` leaves alone.

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> Any:
        is_ring = hasattr(self._layer, "mask_sizes")
        return self._layer.mask_sizes(query_length, self.span) if is_ring else (self.span, 0)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return True

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0


def _run_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class LayerRouter:
    """Replaces the forward method of each decoder layer, so that a step can choose how the layers are run."""

    def __init__(self, layers: nn.ModuleList, cache: Any) -> None:
        self.layers = layers
        self._run_layer: RunLayer = _run_layer
        self._cache = cache
        for index, layer in enumerate(layers):
            layer.forward = self._forward_of(layer, _LayerCache(cache.layers[index], index))

    def through(self, run_layer: RunLayer, run_step: Program) -> Program:
        """Return `run_step`, with each layer of the model going through `run_layer`."""

        def run() -> tuple[Tensor, ...]:
            self._run_layer = run_layer
            try:
                return run_step()
            finally:
                self._run_layer = _run_layer

        return run

    def _forward_of(self, layer: nn.Module, layer_cache: _LayerCache) -> Callable[..., Any]:
        def swap_cache(value: Any) -> Any:
            return layer_cache if value is self._cache else value

        def forward(*args: Any, **kwargs: Any) -> Any:
            layer_cache.span = self._cache.span
            keywords = {name: swap_cache(value) for name, value in kwargs.items()}
            return self._run_layer(layer, *map(swap_cache, args), **keywords)

        return forward


def install(model: Any, cache: Any) -> None:
    """Route the model's layers, if they can be found. Eager steps then take the same route as compiled ones."""
    attention.install(model)
    layers = decoder_layers(model)
    if layers is not None and len(layers) == len(cache.layers):
        setattr(model, _ROUTER, LayerRouter(layers, cache))


def uninstall(model: Any) -> None:
    attention.uninstall(model)
    if router := vars(model).pop(_ROUTER, None):
        for layer in router.layers:
            del layer.forward


def router_of(model: Any) -> LayerRouter | None:
    return getattr(model, _ROUTER, None)


@cache
def compile_layer(compiler: str) -> RunLayer:
    """Compile the function that runs a layer. Dynamo reuses its graph for every layer of the same kind and shape."""

    def compile_graph(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        # The arithmetic that matters is in our own kernels. What is left is too small to gain from more threads, or
        # from Inductor's vector headers, which take 15 s to compile.
        compiled = background.DeferredGraph(graph, examples, compiler, {"cpp.vec_isa_ok": False, "cpp.threads": 1})

        def run(*arguments: Tensor) -> Any:
            with _beneath_dynamo[-1]:
                return compiled(*arguments)

        return run

    return torch.compile(_run_layer, backend=compile_graph, fullgraph=True, dynamic=False)


@contextmanager
def beneath_dynamo(context: AbstractContextManager[Any]) -> Iterator[None]:
    """Make compiled layers enter `context` once Dynamo's guards have passed, so that the guards never see it."""
    _beneath_dynamo.append(context)
    try:
        yield
    finally:
        _beneath_dynamo.pop()
