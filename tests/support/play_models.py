"""Run as a script, alone or under torchrun: load each model as the engine would, play a chat, and print the turns.

One process for many models spares each the seconds of importing torch.
"""

import json
import os
import sys
from pathlib import Path

import torch
from msgspec.structs import replace

from tests.support.loop import Loop
from tpuchat.engine.backends import detect
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.sharding.readback import read_back
from tpuchat.protocol.options import EngineOptions


def main(device_type, mode, result_path, *cases):
    torch.set_grad_enabled(False)
    hardware = detect.detect(device_type)
    backend = backend_for(hardware)
    group = backend.join_group() if "RANK" in os.environ else ControlGroup()
    backend.claim()
    results = []
    for folder, rules, *quantize in map(json.loads, cases):
        options = EngineOptions(model=folder, dtype="float32", context=512, tp=group.size, tp_rules=rules)
        options = replace(options, quantize=quantize[0]) if quantize else options
        prepared = load_plan.prepare(options, hardware)
        model = weights.load_model(prepared, backend, lambda _: None)
        loop = Loop(model, backend, mode, group=group)
        turns = loop.play()
        real = read_back(prepared.plan, model, loop.runner.cache.bytes if loop.runner else 0, group)
        results.append(
            {
                "turns": turns,
                "notices": loop.notices,
                "unexpected": [str(one) for one in loop.compiles if one.unexpected],
                "predicted": figures(prepared.plan),
                "real": figures(real),
            }
        )
    if group.is_rank_zero:
        Path(result_path).write_text(json.dumps(results))
    group.all_true(True)
    os._exit(0)


def figures(plan):
    return {"weights": plan.weight_bytes_per_rank, "cache": plan.cache_bytes_per_rank, "rules": repr(plan.rules)}


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []
    main(*arguments)
