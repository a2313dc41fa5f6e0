"""Relates a model's weights to the stored tensors that transformers renames and fuses to make them."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as hf
from transformers.conversion_mapping import get_model_conversion_mapping

from tpuchat.engine.inspect.diff import names
from tpuchat.engine.inspect.diff.weight import ReadRows, Weight, spans


def stored_parts(skeleton: Any, stored: dict[str, Weight]) -> dict[str, list[str]]:
    """For each of the model's weights, list the stored tensors whose rows, one after another, are its rows.

    That is one tensor, or one or two for each expert. A weight that is made in any other way is left out.
    """
    own, transforms = skeleton.state_dict(), get_model_conversion_mapping(skeleton)
    renamings = [one for one in transforms if isinstance(one, hf.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, hf.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found, converted = defaultdict(list), set()
    for key in stored:
        name, pattern = hf.rename_source_key(key, renamings, converters, skeleton.base_model_prefix, own)
        numbers = [int(part) for part in key.split(".") if part.isdigit()]
        if pattern is None:
            found[name].append((0, 0, key))
        elif numbers and _only_stacks(by_pattern[pattern]):
            expert, place_in_expert = numbers[-1], by_pattern[pattern].source_patterns.index(pattern)
            found[name].append((expert, place_in_expert, key))
        else:
            converted.add(key)
    parts = {name: [key] for name, key in names.pair(own, stored.keys() - converted).items()}
    return parts | {name: [key for *_, key in sorted(keys)] for name, keys in found.items() if name in own}


def joined(parts: list[Weight], shape: tuple[int, ...]) -> Weight:
    """Return the weight that is made of these parts. It has the model's `shape` if their sizes add up to that."""
    if len(parts) == 1 or sum(part.elements for part in parts) != torch.Size(shape).numel():
        return parts[0]
    rows_each = parts[0].shape[0]

    def read_rows(start: int, stop: int) -> Tensor:
        return torch.cat([parts[index].open()(first, last) for index, first, last in spans(start, stop, rows_each)])

    return Weight(shape, parts[0].dtype, lambda: read_rows)


def split(whole: Weight, parts: dict[str, Weight]) -> dict[str, Weight]:
    """Undo `joined`: return the rows of `whole` under the names, and in the shapes, of its parts."""
    if len(parts) == 1:
        return dict.fromkeys(parts, whole)

    def rows_from(first: int, part: Weight) -> Weight:
        def open_rows() -> ReadRows:
            read_rows = whole.open()
            return lambda start, stop: read_rows(first + start, first + stop)

        return replace(part, open=open_rows)

    return {name: rows_from(index * part.shape[0], part) for index, (name, part) in enumerate(parts.items())}


def _only_stacks(converter: Any) -> bool:
    """Whether a converter only stacks the experts, and perhaps joins each one's gate and up projections."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return steps in ([(hf.MergeModulelist, 0)], [(hf.MergeModulelist, 0), (hf.Concatenate, 1)])
