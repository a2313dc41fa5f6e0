"""Replaces a plan's predicted shapes and sizes with those of the weights that the ranks have loaded."""

from typing import Any

from msgspec.structs import replace

from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.sharding import memory
from tpuchat.engine.sharding.model_spec import wildcard
from tpuchat.engine.sharding.planner import styles_of
from tpuchat.engine.shards import local
from tpuchat.protocol.records import Plan


def read_back(plan: Plan, model: Any, cache_bytes: int, group: ControlGroup) -> Plan:
    """Return `plan` with measured shapes and sizes. Every rank must call this, since it gathers from all of them."""
    shards = [(wildcard(name), local(weight)) for name, weight in model.named_parameters()]
    styles = styles_of(plan.rules)
    rules = {}
    for pattern, rule in plan.rules.items():
        governed = [shard for name, shard in shards if memory.governing(name, styles) == pattern]
        rules[pattern] = replace(
            rule,
            style=model.tp_plan[pattern],
            shard_shape=list(governed[0].shape) if governed else [],
            bytes_per_rank=sum(shard.nbytes for shard in governed),
        )
    ranks = group.gather([sum(shard.nbytes for _, shard in shards), cache_bytes])
    return replace(
        plan,
        rules=rules,
        weight_bytes_per_rank=[int(weights) for weights, _ in ranks],
        cache_bytes_per_rank=[int(cache) for _, cache in ranks],
    )
