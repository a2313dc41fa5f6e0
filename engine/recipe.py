"""All that is decided about a model before its weights are touched."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tpuchat.catalog.source import Source, locate
from tpuchat.engine import architecture
from tpuchat.engine.cpu.widening import widen
from tpuchat.engine.sharding.blueprint import Blueprint, draw_up
from tpuchat.engine.sharding.planner import make_plan
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware, Plan


@dataclass(frozen=True)
class Recipe:
    options: EngineOptions
    hardware: Hardware
    source: Source
    config: Any
    # A lone CPU process stores weights its own way. Both are drawn up now, since building a model later, in another
    # thread, would change torch's default dtype under the running one.
    alone: Blueprint
    sharded: Blueprint

    def blueprint_for(self, options: EngineOptions) -> Blueprint:
        return self.alone if self.hardware.hosts == 1 and options.tp in ("auto", 1) else self.sharded

    @property
    def blueprint(self) -> Blueprint:
        return self.blueprint_for(self.options)

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.blueprint, self.hardware, self.options)


def default_model(hardware: Hardware) -> str:
    return "HuggingFaceTB/SmolLM2-360M-Instruct" if hardware.device == "cpu" else "Qwen/Qwen3-0.6B"


def prepare(options: EngineOptions, hardware: Hardware) -> Recipe:
    source = locate(options.model or default_model(hardware), options.revision, options.trust_remote_code)
    config = architecture.read_config(source, options.trust_remote_code)

    def blueprint(dtype: str, try_widening: bool) -> Blueprint:
        model = architecture.skeleton(
            copy.deepcopy(config), source.name, getattr(torch, dtype), options.trust_remote_code
        )
        auto_class = architecture.auto_class(config, source.name).__name__
        return draw_up(model, source.name, auto_class, dtype, widened=try_widening and widen(model))

    alone = sharded = blueprint(_default_dtype(hardware) if options.dtype == "auto" else options.dtype, False)
    saved_as = (
        (config.dtype or config.get_text_config().dtype) if options.dtype == "auto" else getattr(torch, options.dtype)
    )
    if hardware.device == "cpu" and saved_as == torch.bfloat16 and not options.kernels:
        alone = blueprint("bfloat16", try_widening=True)
    return Recipe(options, hardware, source, config, alone, sharded)


def _default_dtype(hardware: Hardware) -> str:
    if hardware.device == "cpu":
        return "float32"  # Most CPUs are slow at bfloat16 arithmetic.
    if hardware.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "float16"
    return "bfloat16"
