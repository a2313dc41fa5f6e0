"""Sharding the weights that transformers rearranges as it loads them.

transformers cuts each tensor of a checkpoint to this rank's part first, and converts it afterwards. Where a conversion
splits, joins, transposes or interleaves, that gives the wrong part, often with the right shape. Here such a
weight is converted whole on the host, and only then cut.

Exported snippets copy this source, so it must not import tpuchat.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import core_model_loading as hf


@contextmanager
def converting_before_sharding() -> Iterator[None]:
    """Call from_pretrained inside this."""
    start_reading, add_tensor, convert = hf.spawn_materialize, hf.WeightTransform.add_tensor, hf.WeightConverter.convert

    def put_off_reading(*args: Any, **options: Any) -> Callable[..., Any]:
        return partial(start_reading, *args, **options)  # Only `add_tensor` is told which conversion will follow.

    def read_and_add(transform: Any, target: str, source: str, pattern: str, reading: Any) -> None:
        if converts_whole(transform):
            _, stored, _, dtype = reading.args
            reading = partial(start_reading, None, stored, "cpu", dtype)  # With no thread, it is read when needed.
        add_tensor(transform, target, source, pattern, reading())

    def convert_and_cut(converter: Any, name: str, model: Any, **options: Any) -> dict[str, Any]:
        converted: dict[str, Any] = convert(converter, name, model=model, **options)
        if not converts_whole(converter):
            return converted
        return {name: _this_ranks_part(model, name, whole) for name, whole in converted.items()}

    with ExitStack() as stack:
        stack.enter_context(patch.object(hf, "spawn_materialize", put_off_reading))
        stack.enter_context(patch.object(hf.WeightTransform, "add_tensor", read_and_add))
        stack.enter_context(patch.object(hf.WeightConverter, "convert", convert_and_cut))
        yield


def converts_whole(transform: Any) -> bool:
    """Stacking the experts of a layer, and joining their gate and up halves, works as well on each rank's part."""
    operations = [type(operation) for operation in getattr(transform, "operations", None) or ()]
    return operations not in ([], [hf.MergeModulelist], [hf.MergeModulelist, hf.Concatenate])


def _this_ranks_part(model: Any, name: str, converted: Tensor | list[Tensor]) -> Tensor:
    whole = converted[0] if isinstance(converted, list) else converted
    path, _, leaf = name.rpartition(".")
    target = getattr(model.get_submodule(path), leaf, None)
    if isinstance(target, DTensor) and target.shape == whole.shape:  # transformers reports any other shape.
        whole = hf.DtensorShardOperation(target).shard_tensor(whole).contiguous().clone()
    return whole.to(model._device_mesh.device_type)
