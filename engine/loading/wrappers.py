"""Removes the names that training wrappers, such as torch.compile and DDP, add to the keys of a state dict."""

from collections.abc import Collection
from typing import Generic, NamedTuple, TypeVar

from torch import nn

from tpuchat.errors import BadInput

# These wrap a whole model. Deeper in a key, such a word is a layer's own name.
_AROUND_THE_MODEL = {"module": "DDP or DeepSpeed", "pretrained_model": "TRL", "policy": "TRL"}
_AROUND_ANY_LAYER = {
    "_orig_mod": "torch.compile",
    "_fsdp_wrapped_module": "FSDP",
    "_fpw_module": "FSDP",
    "_orig_module": "PyTorch/XLA's FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "_forward_module": "Lightning",
}

_Tensor = TypeVar("_Tensor")


class Unwrapped(NamedTuple, Generic[_Tensor]):
    state: dict[str, _Tensor]
    removed: list[str]  # The wrappers' names.

    def notices(self, model: str) -> list[str]:
        added_by = _AROUND_THE_MODEL | _AROUND_ANY_LAYER
        names = " and ".join(f"`{name}.` from {added_by[name]}" for name in self.removed)
        return [f"The weights of {model} have {names} in their names, which is ignored."] if names else []


def bare_name(key: str, own_names: Collection[str] = ()) -> str:
    """Return a weight's name in the bare model. A word in `own_names` names one of its modules, and is kept."""
    kept: list[str] = []
    for part in key.split("."):
        is_wrapper = part in _AROUND_ANY_LAYER or (part in _AROUND_THE_MODEL and not kept)
        if part in own_names or not is_wrapper:
            kept.append(part)
    return ".".join(kept)


def unwrap(state: dict[str, _Tensor], model: str, own_names: Collection[str] = ()) -> Unwrapped[_Tensor]:
    """Rename the weights as the bare model has them."""
    renamed: dict[str, _Tensor] = {}
    removed: set[str] = set()
    for key, tensor in state.items():
        name = bare_name(key, own_names)
        removed |= set(key.split(".")) - set(name.split("."))
        if name in renamed:
            raise BadInput(f"{model} holds {name} twice, under different prefixes.", "Save only one of the two models.")
        renamed[name] = tensor
    return Unwrapped(renamed, sorted(removed))


def module_names(model: nn.Module) -> set[str]:
    """Return every word in the paths of a model's modules."""
    return {path.rpartition(".")[2] for path, _ in model.named_modules(remove_duplicate=False)}
