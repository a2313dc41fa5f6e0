"""Trying a tp_plan on the model's tiny twin before any weight is loaded, with the unsharded twin as the truth.

The ranks shard the twin on their CPUs over gloo, so the check is exact in float32 and compiles nothing.
"""

import logging
import math
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import DistributedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.distributed import mixin

from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import is_lost_peer
from tpuchat.engine.runtime import twin
from tpuchat.engine.runtime.rehearsal import TOLERANCE
from tpuchat.engine.runtime.self_check import relative_errors
from tpuchat.engine.sharding.conversions import converting_before_sharding
from tpuchat.engine.sharding.planner import overrides_of
from tpuchat.errors import Failure, summarize
from tpuchat.protocol.messages import Emit, Notice
from tpuchat.protocol.records import Plan

log = logging.getLogger(__name__)
_PROMPT_TOKENS, _REPLY_TOKENS = 20, 2


def require_correct_sharding(config: Any, make: twin.Build, plan: Plan, group: ControlGroup, emit: Emit) -> None:
    """Raise Failure on every rank if the plan would change the output of this kind of model."""
    fault = None
    for seed in (0, 1):  # Rounding may flip a close choice of expert, but hardly twice.
        built = twin.build(config, make, _generate, plan.tp_size, seed)
        if not group.all_true(built is not None) or built is None:
            emit(Notice("No tiny copy of this model could be built, so its sharding is not checked against one chip."))
            return
        fault = _find_fault(*built, plan, group)
        if group.all_true(fault is None):
            return
    overridden = any(rule.source == "user" for rule in plan.rules.values())
    cause = f"{plan.model} cannot be sharded by this plan. On a tiny copy of it, {fault or 'another rank failed'}."
    raise Failure(cause, "Leave out your tp_plan overrides." if overridden else "It can run on one chip only.")


def _generate(model: Any) -> Tensor:
    ids = twin.ordinary_ids(model, _PROMPT_TOKENS + _REPLY_TOKENS)
    return twin.generated_logits(model, ids[:_PROMPT_TOKENS], ids[_PROMPT_TOKENS:])


def _find_fault(whole: Any, truth: Tensor, plan: Plan, group: ControlGroup) -> str | None:
    try:
        error = float(relative_errors(_generate(_load_sharded(whole, plan, group)), truth).max())
    except Exception as failure:  # Any model's code runs here, and fails at the same point on every rank.
        if is_lost_peer(failure):
            raise
        log.info("The sharded twin failed", exc_info=failure)
        return f"it failed ({summarize(failure, 200)})"
    return None if error <= TOLERANCE else f"the logits were {error:.1%} away from those of one chip"


def _load_sharded(whole: Any, plan: Plan, group: ControlGroup) -> Any:
    """Load the twin's weights, in the form that they would have on disk, as the real ones will be loaded."""
    as_saved = revert_weight_conversion(whole, whole.state_dict())
    config = type(whole.config).from_dict(whole.config.to_dict())
    distributed_config = DistributedConfig(tp_size=plan.tp_size, tp_plan=overrides_of(plan))
    on_the_cpu = patch.object(mixin, "initialize_distributed_mesh", lambda _: (torch.device("cpu"), _CpuMeshes(group)))
    with on_the_cpu, converting_before_sharding():
        sharded = type(whole).from_pretrained(
            None, config=config, state_dict=as_saved, dtype=torch.float32, distributed_config=distributed_config
        )
    sharded.generation_config = whole.generation_config
    return sharded


class _CpuMeshes:
    """Stands in for transformers' TransformersDeviceMesh, which would be on the accelerator."""

    def __init__(self, group: ControlGroup) -> None:
        self._mesh = group.new_cpu_mesh()
        self._unit_meshes: dict[int, DeviceMesh] = {}

    def get_mesh(self, _: object) -> DeviceMesh:
        return self._mesh

    def get_unit_mesh(self, heads: int) -> DeviceMesh:
        """The mesh on which unit_colwise gives the same head to several ranks."""
        if (shards := math.gcd(heads, self._mesh.size())) not in self._unit_meshes:
            ranks, gloo = self._mesh.mesh.reshape(shards, -1), ("gloo", None)
            self._unit_meshes[shards] = DeviceMesh(
                "cpu", ranks, mesh_dim_names=("tp", "unit_replicate"), backend_override=(gloo, gloo)
            )
        return self._unit_meshes[shards]
