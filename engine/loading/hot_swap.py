"""Swaps one LoRA for another by copying into the existing tensors, so that nothing compiles again.

The new LoRA must adapt the same layers or fewer, at the same rank or lower. peft's own hot swap is not used: it pads on
the device, which compiles on a TPU, and it stores the scale as a tensor, which a traced program would not take. Here
the weights are padded on the host, and the scale is folded into B.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpuchat.catalog.source import Source
from tpuchat.engine.loading import adapter_weights
from tpuchat.engine.loading.peft_keys import PREFIX
from tpuchat.errors import BadInput, summarize

_NAME = "default"  # peft's name for a model's only adapter.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base weights as they load.


class Factors(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], times the scale.


def plain_scales(adapted: Any, saved_names: set[str]) -> dict[str, float] | None:
    """The scale of each layer that a LoRA adapts, or None if the adapter does anything but add B·A to linear layers."""
    from peft import LoraConfig
    from peft.tuners.lora import Linear
    from peft.tuners.tuners_utils import BaseTunerLayer

    config = adapted.peft_config[_NAME]
    layers = {name: module for name, module in adapted.named_modules() if isinstance(module, BaseTunerLayer)}
    is_plain = (
        type(config) is LoraConfig
        and config.init_lora_weights in _HARMLESS_INITS
        and not config.layer_replication
        and all(type(layer) is Linear and not layer.lora_variant for layer in layers.values())
        and saved_names == {f"{name}.lora_{factor}.weight" for name in layers for factor in "AB"}
    )
    return {name.removeprefix(PREFIX): layer.scaling[_NAME] for name, layer in layers.items()} if is_plain else None


class LoraSlots:
    """The LoRA layers of a loaded model, reused as buffers for other adapters."""

    def __init__(self, model: Any, adapter: Source, scales: dict[str, float]) -> None:
        self._layers = {name: model.get_submodule(name) for name in scales}
        for layer in self._layers.values():
            layer.scaling[_NAME] = 1.0
        self.copy_in(read(adapter, scales))

    def can_hold(self, new: dict[str, Factors]) -> bool:
        return all(name in self._layers and len(a) <= self._layers[name].r[_NAME] for name, (a, _) in new.items())

    def copy_in(self, new: dict[str, Factors]) -> None:
        """Copy an adapter into the layers, and zero those that it does not adapt."""
        for name, layer in self._layers.items():
            slot_a, slot_b = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
            a, b = new.get(name) or (torch.zeros(slot_a.shape), torch.zeros(slot_b.shape))
            spare_rank = len(slot_a) - len(a)
            slot_a.copy_(F.pad(a, (0, 0, 0, spare_rank)).to(slot_a.dtype))
            slot_b.copy_(F.pad(b, (0, spare_rank)).to(slot_b.dtype))

    def remove_from(self, model: Any) -> None:
        """Put the base layers back, which leaves the model as it was loaded."""
        for name, layer in self._layers.items():
            model.set_submodule(name, layer.get_base_layer())
        vars(model).pop("peft_config", None)


def read(adapter: Source, scales: dict[str, float]) -> dict[str, Factors]:
    try:
        saved = adapter_weights.read(adapter)
        return {
            name: Factors(
                saved[f"{PREFIX}{name}.lora_A.weight"][...].float(),
                saved[f"{PREFIX}{name}.lora_B.weight"][...].float() * scale,
            )
            for name, scale in scales.items()
        }
    except Exception as error:
        cause = f"The weights of {adapter.name} cannot be loaded: {summarize(error)}"
        raise BadInput(cause, adapter.repair_hint(adapter.weight_files()[0])) from error
