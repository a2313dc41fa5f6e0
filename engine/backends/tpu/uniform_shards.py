"""Sharded layers rewritten so that every rank compiles the same program.

The ranks of a group can run a whole step as one program only if it is the same on all of them. Three of
transformers' parallel styles spoil that: they bake the rank's offset into the program, and give the last rank a
smaller shard when a size does not divide. Here the rank is a tensor, and short shards are padded with zeros.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.distributed.tensor_parallel import replace_layer_number_by_wildcard

from tpuchat.engine.backends import int8
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.shards import local


class UniformShards:
    """A model's weights as a traced program takes them. On one chip it changes nothing."""

    def __init__(self, model: Any, group: ControlGroup) -> None:
        self._ranks = group.size
        self._rank = torch.tensor([group.rank]).to(model.device)
        self._forwards: dict[Any, Callable[[Any, Tensor], Tensor]] = {}
        self._shards = {weight: local(weight) for weight in model.parameters()}
        by_style = {
            "embedding_rowwise": self._embed,
            "colwise_gather_output": self._project_and_gather,
            "colwise_rep": self._project_and_gather,
            "rowwise_split_input": self._split_and_project,
            "rowwise_rep": self._split_and_project,
        }
        for name, module in model.named_modules() if group.size > 1 else ():
            if forward := by_style.get(model.tp_plan.get(replace_layer_number_by_wildcard(name))):
                self._forwards[module] = forward
                for weight in module.parameters():
                    self._pad(weight)
                if quantized := int8.stored(module, "weight"):
                    self._pad_scales(module, quantized[1])
        self.weights = [*self._shards.values(), *model.buffers(), *([self._rank] if self._forwards else [])]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, forward in self._forwards.items():
                local_weights = {name: self._shards.get(weight) for name, weight in module._parameters.items()}
                changes = {"forward": partial(forward, module), "_parameters": local_weights, "padding_idx": None}
                stack.enter_context(_attributes_set(module, changes))
            yield

    def _pad(self, weight: Any) -> None:
        """Pad this rank's shard to the size of rank 0's. The weight becomes a view of it, so it is held once."""
        [placement], shard = weight.placements, self._shards[weight]
        if not placement.is_shard():
            return
        axis = placement.dim
        if missing := math.ceil(weight.shape[axis] / self._ranks) - shard.shape[axis]:
            zeros = shard.new_zeros(*shard.shape[:axis], missing, *shard.shape[axis + 1 :])
            self._shards[weight] = padded = torch.cat([shard, zeros], axis)
            weight._local_tensor = padded.narrow(axis, 0, shard.shape[axis])

    def _pad_scales(self, linear: Any, scales: Tensor) -> None:
        """Give a layer in int8 a scale for each row of its padded shard."""
        missing = len(self._shards[linear._parameters["weight"]]) - len(scales)
        linear.weight_scales = F.pad(scales.cpu(), (0, 0, 0, missing)).to(scales.device)

    def _embed(self, embedding: Any, ids: Tensor) -> Tensor:
        """Each rank looks up the ids in its share of the vocabulary, and gives zeros for the others."""
        rows = embedding.weight.shape[0]
        local_ids = ids - self._rank * rows
        is_local = (local_ids >= 0) & (local_ids < rows)
        vectors = type(embedding).forward(embedding, local_ids.clamp(0, rows - 1))  # A subclass may scale them.
        vectors = torch.where(is_local[..., None], vectors, 0)
        dist.all_reduce(vectors)
        return vectors

    def _project_and_gather(self, linear: Any, x: Tensor) -> Tensor:
        """Each rank computes its share of the outputs. The padding ends up last, and is cut off."""
        share = type(linear).forward(linear, x)
        shares = share.new_empty(self._ranks, *share.shape)
        dist.all_gather_into_tensor(shares, share[None])
        output: Tensor = shares.movedim(0, -2).flatten(-2)[..., : linear.out_features]
        return output

    def _split_and_project(self, linear: Any, x: Tensor) -> Tensor:
        """Each rank takes its share of the inputs, and the results are summed."""
        width = linear._parameters["weight"].shape[1]
        shares = F.pad(x, (0, self._ranks * width - x.shape[-1])).unflatten(-1, (self._ranks, width))
        with _attributes_set(linear, {"_parameters": linear._parameters | {"bias": None}}):  # It is added only once.
            output: Tensor = type(linear).forward(linear, shares.index_select(-2, self._rank).squeeze(-2))
        dist.all_reduce(output)
        return output if linear.bias is None else output + linear.bias


@contextmanager
def _attributes_set(module: Any, changes: dict[str, Any]) -> Iterator[None]:
    attributes = vars(module)
    before = dict(attributes)
    attributes.update(changes)
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)
