"""Describes a PEFT adapter from its config and tensor headers."""

import math
import re
from collections import Counter

from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.engine.loading import adapter_weights, peft_keys
from tpuchat.engine.sharding.model_spec import wildcard
from tpuchat.errors import BadInput
from tpuchat.protocol.description import AdapterDescription, AdapterTensor, Module

# What follows a module's name in a key: a part of peft's own, such as lora_A.weight, or else the parameter's name.
_AFTER_THE_MODULE = re.compile(r"(\.(lora_\w+|base_layer|token_adapter)(\..*)?|\.[^.]+)$")


def describe(adapter: Source) -> AdapterDescription:
    config = adapter.table(ADAPTER_CONFIG)
    try:
        state = adapter_weights.read(adapter)
    except BadInput:  # The description's notices give the reason.
        state = {}
    tensors = [AdapterTensor(name, list(one.shape), one.dtype) for name, one in sorted(state.items())]
    repeats = Counter((wildcard(one.name), tuple(one.shape), one.dtype) for one in tensors)
    modules = [
        Module(path, path.removeprefix(peft_keys.PREFIX), 0, count, count * math.prod(shape), list(shape), dtype)
        for (path, shape, dtype), count in repeats.items()
    ]
    rank, alpha = config.get("r"), config.get("lora_alpha", config.get("alpha"))
    return AdapterDescription(
        name=adapter.name,
        kind=str(config.get("peft_type")),
        rank=rank if type(rank) is int else None,
        alpha=alpha if type(alpha) in (int, float) else None,
        # The config may give only a pattern, so the names come from the tensors.
        targets=sorted({_AFTER_THE_MODULE.sub("", module.path).rpartition(".")[2] for module in modules}),
        parameters=sum(module.elements for module in modules),
        tensors=tensors,
        modules=modules,
        config=config,
    )
