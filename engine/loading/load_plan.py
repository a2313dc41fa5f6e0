"""All that is decided about a model before its weights are touched."""

import copy
import dataclasses
from functools import cached_property
from typing import Any

import torch
from msgspec.structs import replace

from tpuchat.catalog.source import Source
from tpuchat.engine.backends.cpu.bf16_linear import widen
from tpuchat.engine.loading import adapters, hf_config, quantization
from tpuchat.engine.sharding.model_spec import ModelSpec, Weight
from tpuchat.engine.sharding.planner import make_plan
from tpuchat.errors import BadInput
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware, Plan


@dataclasses.dataclass(frozen=True)
class LoadPlan:
    options: EngineOptions
    hardware: Hardware
    source: Source
    adapter: Source | None
    config: Any
    quantization: quantization.Quantized | None
    # A lone CPU process stores weights its own way. Both are drawn up now, since building a model later, in another
    # thread, would change torch's default dtype under the running one.
    alone: ModelSpec
    sharded: ModelSpec

    @property
    def spec(self) -> ModelSpec:
        return self._spec_for(self.options)

    @cached_property
    def plan(self) -> Plan:
        return self.planned()

    @property
    def pinned(self) -> EngineOptions:
        """Options under which every host loads the same commit with the same plan."""
        adapter = self.adapter.name if self.adapter else None
        return replace(
            self.options, model=self.source.name, revision=self.source.commit, adapter=adapter, tp=self.plan.tp_size
        )

    def planned(self, **changes: Any) -> Plan:
        options = replace(self.options, **changes)
        if not (packed := self.quantization):
            return make_plan(self._spec_for(options), self.hardware, options)
        if options.tp not in ("auto", 1) or self.hardware.hosts > 1:
            raise BadInput(f"{self.source.name} is quantized, and such a model runs on one chip only.", "Give --tp 1.")
        plan = make_plan(self.alone, replace(self.hardware, tp_sizes=[1]), options)
        return replace(plan, quantization=packed.scheme, quantized_bytes=packed.stored_bytes, obstacle=packed.obstacle)

    def _spec_for(self, options: EngineOptions) -> ModelSpec:
        return self.alone if self.hardware.hosts == 1 and options.tp in ("auto", 1) else self.sharded


def default_model(hardware: Hardware) -> str:
    return "HuggingFaceTB/SmolLM2-360M-Instruct" if hardware.device == "cpu" else "Qwen/Qwen3-0.6B"


def prepare(options: EngineOptions, hardware: Hardware) -> LoadPlan:
    source, adapter = adapters.locate_with_base(options.model or default_model(hardware), options)
    config = hf_config.read_config(source, options.trust_remote_code)
    packed = quantization.examine(source, config, hardware.device)

    def skeleton(dtype: str) -> Any:
        return hf_config.skeleton(copy.deepcopy(config), source.name, getattr(torch, dtype), options.trust_remote_code)

    def spec(dtype: str, try_widening: bool) -> ModelSpec:
        model, auto_class = skeleton(dtype), hf_config.auto_class(config, source.name).__name__
        return ModelSpec.from_model(model, source.name, auto_class, dtype, widened=try_widening and widen(model))

    alone = sharded = spec(_default_dtype(hardware) if options.dtype == "auto" else options.dtype, False)
    saved_as = config.dtype or config.get_text_config().dtype
    stored_as = saved_as if options.dtype == "auto" else getattr(torch, options.dtype)
    if hardware.device == "cpu" and stored_as == torch.bfloat16 and not (options.kernels or adapter or packed):
        alone = spec("bfloat16", try_widening=True)
    if packed and not packed.expands:
        alone = sharded = dataclasses.replace(alone, weights=[Weight("", (packed.stored_bytes,), 1)])
    if adapter:
        adapters.check(adapter, source, skeleton("float32"))
    return LoadPlan(options, hardware, source, adapter, config, packed, alone, sharded)


def _default_dtype(hardware: Hardware) -> str:
    if hardware.device == "cpu":
        return "float32"  # Most CPUs are slow at bfloat16 arithmetic.
    if hardware.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "float16"
    return "bfloat16"
