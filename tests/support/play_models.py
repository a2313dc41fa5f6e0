"""Run as a script, alone or under torchrun: load each model as the engine would, play a chat, and print the turns.

One process for many models spares each the seconds of importing torch.
"""

import json
import os
import sys
from pathlib import Path

import torch

from tests.support.loop import Loop
from tpuchat.engine.backends import detect
from tpuchat.engine.backends.base import POLICIES
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.sharding.readback import read_back
from tpuchat.protocol.options import EngineOptions


def main(device_type, mode, result_path, *cases):
    torch.set_grad_enabled(False)
    policy = POLICIES[device_type]
    hardware = detect.detect(device_type)
    group = ControlGroup.join(policy.collectives) if "RANK" in os.environ else ControlGroup()
    results = []
    for folder, rules in map(json.loads, cases):
        options = EngineOptions(model=folder, dtype="float32", context=512, tp=group.size, tp_rules=rules)
        prepared = load_plan.prepare(options, hardware)
        model = weights.load_model(prepared, detect.claim(hardware), lambda _: None)
        loop = Loop(model, policy, mode, group=group)
        turns = loop.play()
        plan, real = (
            prepared.plan,
            read_back(prepared.plan, model, loop.runner.decoder.cache.bytes if loop.runner.decoder else 0, group),
        )
        results.append(
            {
                "turns": turns,
                "notices": loop.notices,
                "unexpected": [str(one) for one in loop.compiles if one.unexpected],
                "predicted": [plan.weight_bytes_per_rank, plan.cache_bytes_per_rank, repr(plan.rules)],
                "real": [real.weight_bytes_per_rank, real.cache_bytes_per_rank, repr(real.rules)],
            }
        )
    if group.is_leader:
        Path(result_path).write_text(json.dumps(results))
    group.agree(True)
    os._exit(0)


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []
    main(*arguments)
