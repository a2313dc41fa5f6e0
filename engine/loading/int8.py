"""Quantizing a model's linear and expert weights to int8 one by one, as transformers loads them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from tpuchat.engine.backends import int8
from tpuchat.engine.backends.active_experts import active_experts
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.shards import local


def should_quantize(module: nn.Module, name: str, weight: Tensor) -> bool:
    """Whether this weight is kept in int8. A model's own subclass of nn.Linear may do anything, so it is left alone."""
    if type(module) in (nn.Linear, int8.Int8Linear):
        return name == "weight"
    # transformers gives this method to the experts that go through its interface, which have a standard layout.
    return hasattr(module, "_apply_gate") and name in int8.EXPERT_WEIGHTS and weight.ndim == 3


def weight_names(model: Any) -> set[str]:
    return {
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if should_quantize(module, name, weight)
    }


class Quantizer:
    """Turns the weights of one model into int8. Load the model inside `watching`, and then call `finish`."""

    def __init__(self, vocabulary: int, backend: Backend) -> None:
        self._vocabulary, self._backend = vocabulary, backend
        self._converted: set[nn.Module] = set()
        self._scales: dict[Tensor, Tensor] = {}  # By quantized weight, since layers may share one.

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Otherwise threads would read the whole model ahead of us. A later load in this process is in int8 too.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        with register_module_parameter_registration_hook(self._on_parameter):  # type: ignore[arg-type]
            yield

    def finish(self, model: nn.Module) -> None:
        """Quantize the weights that were put off, such as the output layer, and register all scales."""
        for module in filter(self._converted.__contains__, model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if should_quantize(module, name, weight):
                    if weight.is_floating_point():
                        setattr(module, name, self._quantize(module, weight))
                    module.register_buffer(f"{name}_scales", self._scales[getattr(module, name)], persistent=False)
            vars(module)["multiply"] = self._backend.multiply_int8

    def _on_parameter(self, module: nn.Module, name: str, weight: Tensor) -> Tensor:
        """torch calls this when a layer is built, and again when its weight arrives. It returns what to register."""
        if not should_quantize(module, name, weight):
            return weight
        if module not in self._converted:  # This comes before sharding, which wraps the forward that it finds.
            self._converted.add(module)
            own_class: Any = type(module)
            is_linear = isinstance(module, nn.Linear)
            module.__class__ = int8.Int8Linear if is_linear else int8.experts_class(own_class, active_experts)
        may_be_tied = weight.shape[0] == self._vocabulary  # transformers ties weights at the very end.
        has_arrived = weight.is_floating_point() and getattr(weight, "_is_hf_initialized", False)
        return self._quantize(module, weight) if has_arrived and not may_be_tied else weight

    def _quantize(self, module: nn.Module, weight: Tensor) -> nn.Parameter:
        """Each rank quantizes its own shard, on the host, where nothing has to be compiled for it."""
        shard, input_axis = local(weight).detach(), -2 if getattr(module, "is_transposed", False) else -1
        values, scales = (part.to(shard.device) for part in int8.quantize(shard.cpu(), input_axis))
        if isinstance(weight, DTensor):
            layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
            values = DTensor.from_local(values, weight.device_mesh, weight.placements, run_check=False, **layout)
        quantized = nn.Parameter(values, requires_grad=False)
        vars(quantized)["_is_hf_initialized"] = True  # Otherwise transformers would fill it with random numbers.
        self._scales[quantized] = scales
        return quantized
