"""Run under torchrun with a model's folder: plant faults in its sharding, and print what the start-up check says."""

import json
import sys
from unittest.mock import patch

import torch
from msgspec.structs import replace

from tests.support.loading import prepare
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.loading import hf_config
from tpuchat.engine.sharding import conversions, rehearsal
from tpuchat.errors import Failure
from tpuchat.protocol.records import Rule


def verdict(folder, group, **styles):
    prepared = prepare(folder, tp=group.size, dtype="bfloat16")
    rules = {f"model.layers.*.{name}": Rule(style, "auto", "") for name, style in styles.items()}
    plan = replace(prepared.plan, rules=prepared.plan.rules | rules)
    make = hf_config.auto_class(prepared.config, folder).from_config
    try:
        rehearsal.require_correct_sharding(prepared.config, make, plan, group, print)
    except Failure as failure:
        return failure.problem.cause
    return "passed"


def main(gpt_oss, gemma3n, hrm):
    torch.set_grad_enabled(False)
    group = ControlGroup.join("gloo")
    open_mlp = {"mlp.gate_proj": "colwise", "mlp.up_proj": "colwise", "mlp.down_proj": "rowwise"}
    verdicts = {
        "no fault": [verdict(folder, group) for folder in (gpt_oss, gemma3n, hrm)],
        "a bias added by every rank": verdict(gpt_oss, group, **{"mlp.experts": "moe_tp_experts"}),
        "a mean over one shard": verdict(gemma3n, group, **open_mlp),
    }
    with patch.object(conversions, "converts_whole", lambda _: False):
        verdicts["weights cut before they are converted"] = verdict(hrm, group)
    if group.is_rank_zero:
        print("VERDICTS", json.dumps(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
