"""Takes apart the raw state dict of a PEFT model, in which the base's weights and the adapter's lie side by side."""

import re
from collections.abc import Collection
from typing import TypeVar

PREFIX = "base_model.model."
_ADAPTER_NAME = re.compile(r"\.lora_(?:embedding_)?A\.(?!weight$)([^.]+)")
_AROUND_A_BASE_LAYER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")

_Tensor = TypeVar("_Tensor")


def is_raw(state: Collection[str]) -> bool:
    """Whether the state dict is that of a model with an adapter's layers still in it."""
    return any(".base_layer." in key or ".lora_A." in key for key in state)


def name_in_base(key: str) -> str:
    """Return the name that a weight of the base model had before the adapter was added."""
    return _AROUND_A_BASE_LAYER.sub("", key.removeprefix(PREFIX))


def of_base(state: dict[str, _Tensor]) -> dict[str, _Tensor]:
    """Return the weights of the base model."""
    marks = {f".{name}." for name in _adapter_names(state)}
    return {name_in_base(key): tensor for key, tensor in state.items() if not any(mark in f"{key}." for mark in marks)}


def as_saved_by_peft(state: dict[str, _Tensor], with_base: bool) -> dict[str, _Tensor]:
    """Return the adapter's weights under the names that peft's save_pretrained gives them.

    Of several adapters, this takes the default one. `with_base` keeps any layers of the base that are there too.
    """
    names = _adapter_names(state)
    wanted = next(iter(names)) if len(names) == 1 else "default"
    own = re.compile(rf"(\.modules_to_save)?\.{re.escape(wanted)}(?=\.|$)")
    if not any(map(own.search, state)):
        return {_prefixed(key): tensor for key, tensor in state.items()}
    others = {f".{name}." for name in names - {wanted}} | {".original_module."}
    return {
        # peft also drops the last word of the name of DoRA's magnitudes.
        _prefixed(own.sub("", key)).replace("_vector.weight", "_vector"): tensor
        for key, tensor in state.items()
        if own.search(key) or (with_base and not any(mark in f"{key}." for mark in others))
    }


def _prefixed(key: str) -> str:
    """A model that got its adapter from transformers' add_adapter has no wrapper, and so no prefix."""
    return key if key.startswith("base_model.") else PREFIX + key


def _adapter_names(state: Collection[str]) -> set[str]:
    return {match[1] for key in state if (match := _ADAPTER_NAME.search(key))} or {"default"}
