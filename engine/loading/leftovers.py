"""Decides between two readings of one folder by comparing the start of a few weights."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from tpuchat.catalog import tensors, weight_files
from tpuchat.catalog.locate import locate
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpuchat.config.settings import model_key
from tpuchat.engine.loading import adapter_weights, peft_keys, state_dict, wrappers
from tpuchat.errors import BadInput, Failure

_COMPARED_ELEMENTS = 16384
_COMPARED_WEIGHTS = 8


def adapter_beside(model: Source) -> Source | None:
    """Return the adapter in a full model's folder if it still has to be applied, or None if there is none to apply.

    A merged model is often saved into its adapter's folder, and applying the adapter again would double its effect.
    """
    if model.gguf or not model.has(ADAPTER_CONFIG):
        return None
    adapter = replace(model, as_adapter=True)
    if model.has_headers or model.commit is None:  # A pickle on the Hub would have to be downloaded to look into it.
        if peft_keys.is_raw(state_dict.read(model)):
            return adapter
        if not any(map(model.has, ADAPTER_WEIGHTS)):
            return None
    settings = model.table(ADAPTER_CONFIG)
    declared = model_key(str(settings.get("base_model_name_or_path") or ""))
    if declared == model.name:
        return adapter
    try:
        is_unchanged = _has_the_weights_of(model, locate(declared, settings.get("revision")), adapter)
    except Failure:
        is_unchanged = None
    if is_unchanged is None:
        cause = (
            f"{model.name} holds both a model and an adapter. Whether the adapter is already merged in is unknown,"
            f" since the model cannot be compared with its base, {declared or 'which is not named'}."
        )
        fix = f"To apply it, add --adapter {model.name}. If it is merged, use a copy without {ADAPTER_CONFIG}."
        raise BadInput(cause, fix)
    return adapter if is_unchanged else None


def require_no_newer_pickle(model: Source) -> None:
    """Raise BadInput if a local pytorch_model.bin is newer than the safetensors beside it, and has other weights."""
    used = model.weight_files()
    if model.commit or not model.has_headers:
        return
    for name in weight_files.left_over(model):
        is_newer_pickle = name.startswith("pytorch_model") and weight_files.is_newer(model, name, than=used)
        if is_newer_pickle and _differs(model, name):
            cause = f"{model.name} holds two saves: {used[0]}, and the newer {name} with other weights."
            raise BadInput(cause, "Move the one that you do not want out of the folder.")


def _differs(model: Source, pickle_name: str) -> bool:
    used = wrappers.unwrap(state_dict.read(model), model.name).state
    try:
        other = wrappers.unwrap(state_dict.read_file(model, pickle_name), model.name).state
    except BadInput:  # It cannot be the one that was meant.
        return False
    shared = [key for key, tensor in other.items() if key in used and len(tensor.shape) == 2]
    spread = shared[:: max(len(shared) // _COMPARED_WEIGHTS, 1)]
    return not all(_are_equal(used[key][:4], other[key][:4]) for key in spread)


def _has_the_weights_of(model: Source, base: Source, adapter: Source) -> bool | None:
    """Whether a layer that the adapter adapts is the same in both models, or None if that cannot be told."""
    if not (model.has_headers and base.has_headers) or base.gguf:
        return None
    keys = (key.removeprefix(peft_keys.PREFIX) for key in adapter_weights.read(adapter))
    layers = [key.rpartition(".lora_A")[0] or key.rpartition(".")[0] for key in keys if "lora_B" not in key]
    for layer in sorted(layers, key=lambda name: ".layers." not in name)[:_COMPARED_WEIGHTS]:
        own, original = (_start_of(one, f"{layer}.weight") for one in (model, base))
        if own is not None and original is not None:
            was_quantized_since = own.itemsize == 1 and own.dtype != original.dtype  # That changes every weight too.
            return None if was_quantized_since else _are_equal(own, original)
    return None


def _start_of(source: Source, name: str) -> Tensor | None:
    if not (found := tensors.read_start(source, name, _COMPARED_ELEMENTS)):
        return None
    tensor, data = found
    return torch.frombuffer(bytearray(data), dtype=str_to_torch_dtype.get(tensor.dtype, torch.uint8))


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Whether one is the other, perhaps saved in another dtype."""
    return torch.equal(one.to(other.dtype), other) or torch.equal(other.to(one.dtype), one)
