"""Works out the weights that merging a LoRA would give, a block of rows at a time.

peft builds its layers on the meta device, and each one's scaling and layout are read from there. Its own merge would
hold several float32 copies of a whole weight.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.engine.inspect.diff.weight import ReadRows, Weight, spans
from tpuchat.engine.inspect.stored_tensors import StoredTensor, list_tensors
from tpuchat.engine.loading import adapter_weights, peft_keys
from tpuchat.errors import BadInput

_NAME = "default"  # What peft calls the only adapter of a model.
# The other ways to initialize a LoRA, such as PiSSA, also change the base's weights each time that it is loaded.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# Beside a resized module in modules_to_save, peft may save its two copies too, and it loads neither.
_NOT_A_WHOLE_WEIGHT = re.compile(r"\.(lora_|trainable_tokens_delta|modules_to_save\.|original_module\.)")


def require_supported(adapter: Source) -> None:
    settings = adapter.table(ADAPTER_CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise _cannot_merge(adapter, f"its peft_type is {kind!r}, and only 'LORA' is supported")
    if (init := settings.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise _cannot_merge(adapter, f"init_lora_weights={init!r} changes its base too")
    if settings.get("layer_replication"):
        raise _cannot_merge(adapter, "it uses layer_replication")


def merged_weights(adapter: Source, adapted: nn.Module, base: dict[str, Weight]) -> dict[str, Weight]:
    """Return the weights that the adapter changes or brings. `adapted` is the skeleton with peft's layers in it.

    The names, in `base` too, are those that the weights have in the model without its adapter.
    """
    saved = adapter_weights.renamed(adapter, list_tensors(adapter))
    stored = {key.removeprefix(peft_keys.PREFIX): tensor for key, tensor in saved.items()}
    # These replace the base's own: modules_to_save, trained biases, and embeddings that were resized.
    whole = {
        peft_keys.name_in_base(key): Weight.of(tensor)
        for key, tensor in stored.items()
        if not _NOT_A_WHOLE_WEIGHT.search(key)
    }
    try:
        return whole | dict(_updated(adapter, adapted, stored, base | whole))
    except KeyError as error:
        raise _cannot_merge(adapter, f"transformers renames or fuses {error.args[0]} as it loads") from error


def _updated(
    adapter: Source, adapted: nn.Module, stored: dict[str, StoredTensor], base: dict[str, Weight]
) -> Iterator[tuple[str, Weight]]:
    from peft.tuners import lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    paths: dict[Any, str] = {layer: path for path, layer in adapted.named_modules()}
    for layer, path in paths.items():
        if not isinstance(layer, lora.LoraLayer | TrainableTokensLayer):
            continue
        name = peft_keys.name_in_base(f"{path}.{getattr(layer, 'parameter_name', 'weight')}")
        if base[name].shape != tuple(getattr(layer.get_base_layer(), name.rpartition(".")[2]).shape):
            raise _cannot_merge(adapter, f"it was trained on a resized {name}, which it did not save")
        if isinstance(layer, TrainableTokensLayer):
            rows = stored[f"{paths[layer.tied_adapter or layer]}.trainable_tokens_delta"]
            yield name, _with_rows_replaced(base[name], layer.token_indices[_NAME], rows)
            continue
        is_plain_or_dora = layer.use_dora[_NAME] or _NAME not in layer.lora_variant
        if type(layer) not in (lora.Linear, lora.Embedding, lora.ParamWrapper) or not is_plain_or_dora:
            raise _cannot_merge(adapter, f"{path} is a {type(layer.lora_variant.get(_NAME, layer)).__name__}")
        is_embedding, scaling = type(layer) is lora.Embedding, layer.scaling[_NAME]
        keys = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        a, b = (stored[f"{path}.{key}"] for key in keys)
        is_transposed = is_embedding or layer.fan_in_fan_out
        if len(base[name].shape) == 3:  # It is a stack of experts.
            is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
        weight = _with_low_rank_update(base[name], a, b, scaling, is_transposed)
        if layer.use_dora[_NAME]:
            weight = _with_magnitudes(weight, stored[f"{path}.lora_magnitude_vector"], is_transposed)
        yield name, weight
        if layer.lora_bias[_NAME]:
            if (bias := f"{path}.bias") not in base:
                raise _cannot_merge(adapter, f"it adds a bias to {path}, which has none")
            yield bias, _with_added(base[bias], Weight.of(stored[f"{path}.lora_B.bias"]), scaling)


def _with_low_rank_update(
    weight: Weight, a: StoredTensor, b: StoredTensor, scaling: float, is_transposed: bool
) -> Weight:
    """Add scaling * B @ A. A transposed weight is stored as [inputs, outputs], as in an embedding or in GPT-2.

    In a stack of experts, each has factors of its own.
    """
    experts, rows_each = math.prod(weight.shape[:-2]), weight.shape[-2]

    def open_rows() -> ReadRows:
        read_rows = weight.open()
        all_a = a.read().unflatten(0, (experts, -1))  # [experts, rank, inputs]
        all_b = b.read().unflatten(1, (-1, experts)).permute(2, 0, 1)  # [experts, outputs, rank]
        left, right = (all_a.mT, all_b.mT) if is_transposed else (all_b, all_a)

        def read_updated(start: int, stop: int) -> Tensor:
            pieces = spans(start, stop, rows_each)
            updates = [left[expert, first:last].double() @ right[expert].double() for expert, first, last in pieces]
            return read_rows(start, stop).add_(torch.cat(updates), alpha=scaling)

        return read_updated

    return replace(weight, open=open_rows)


def _with_magnitudes(weight: Weight, magnitudes: StoredTensor, is_transposed: bool) -> Weight:
    """Scale the weights of each output so that their norm is the one that DoRA has learnt."""

    def open_rows() -> ReadRows:
        read_rows, wanted = weight.open(), magnitudes.read().double()  # [outputs]
        if is_transposed:  # An output is a column, whose norm takes a pass of its own.
            squares = sum((block.square().sum(0) for block in weight.blocks()), torch.zeros_like(wanted))
            return lambda start, stop: read_rows(start, stop).mul_(wanted / squares.sqrt())

        def read_scaled(start: int, stop: int) -> Tensor:
            rows = read_rows(start, stop)
            return rows.mul_(wanted[start:stop, None] / torch.linalg.vector_norm(rows, dim=1, keepdim=True))

        return read_scaled

    return replace(weight, open=open_rows)


def _with_added(weight: Weight, other: Weight, scaling: float) -> Weight:
    def read_rows(start: int, stop: int) -> Tensor:
        return weight.open()(start, stop) + scaling * other.open()(start, stop)

    return replace(weight, open=lambda: read_rows)


def _with_rows_replaced(weight: Weight, token_ids: list[int], new_rows: StoredTensor) -> Weight:
    def open_rows() -> ReadRows:
        read_rows, ids, values = weight.open(), torch.tensor(token_ids), new_rows.read()

        def read_replaced(start: int, stop: int) -> Tensor:
            is_here = (ids >= start) & (ids < stop)
            return read_rows(start, stop).index_copy_(0, ids[is_here] - start, values[is_here].double())

        return read_replaced

    return replace(weight, open=open_rows)


def _cannot_merge(adapter: Source, reason: str) -> BadInput:
    fix = "Merge it with peft's merge_and_unload, save the result, and compare that."
    return BadInput(f"The update of the adapter {adapter.name} cannot be worked out: {reason}.", fix)
