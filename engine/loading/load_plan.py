"""Everything that is decided about a model before its weights are read: its files, its dtype and its sharding."""

import copy
import dataclasses
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from tpuchat.catalog import fingerprints
from tpuchat.catalog.download import OnProgress
from tpuchat.catalog.source import Source
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.loading import adapters, embeddings, hf_config, int8, quantization
from tpuchat.engine.sharding.model_spec import ModelSpec, Weight, wildcard
from tpuchat.engine.sharding.planner import make_plan
from tpuchat.errors import BadInput
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Fingerprints, Hardware, Plan


@dataclasses.dataclass(frozen=True)
class LoadPlan:
    options: EngineOptions
    hardware: Hardware
    source: Source
    adapter: Source | None
    adapter_fit: adapters.Fit
    with_vision_tower: bool  # Whether the adapter needs the class with the vision tower.
    files: Fingerprints  # Taken before they were read, so that a change during the load is noticed too.
    config: Any
    quantization: quantization.Quantized | None
    # The model on one rank and in a group, which differ where one rank keeps its weights in bfloat16. Both are built
    # now, because building a model later, in another thread, would change torch's default dtype under the running one.
    alone: ModelSpec
    sharded: ModelSpec
    int8_patterns: set[str]  # The weights that `quantize` applies to.

    @property
    def spec(self) -> ModelSpec:
        return self._spec_for(self.options)

    @property
    def lora_scales(self) -> dict[str, float] | None:
        return self.adapter_fit.lora_scales

    @property
    def expands(self) -> bool:
        """Whether the checkpoint is quantized, and is turned into plain weights as it loads."""
        return self.quantization is not None and self.quantization.expands

    @cached_property
    def plan(self) -> Plan:
        return self.planned()

    @property
    def merges_adapter(self) -> bool:
        """Whether an adapter is merged into the base weights, which has to come before sharding or quantizing."""
        return self.adapter is not None and (self.plan.tp_size > 1 or self.options.quantize != "off")

    @property
    def loads_from_copy(self) -> bool:
        """Whether each host first writes a plain copy of the model, because a rank cannot load the original."""
        quantized = self.quantization
        must_expand_whole = quantized is not None and not quantized.by_tensor and self.plan.tp_size > 1
        return self.merges_adapter or must_expand_whole

    def differs_only_in_adapter(self, other: "LoadPlan") -> bool:
        """Whether both plans put the same base model, from the same files, on one chip with the same settings."""

        def base_of(plan: LoadPlan) -> object:
            source, settings = plan.source, replace(plan.options, model=None, revision=None, adapter=None)
            shape = plan.alone.auto_class, plan.adapter_fit.vocabulary
            return source.name, source.commit, plan.files.get(source.name), shape, settings

        is_on_one_chip = self.plan.tp_size == other.plan.tp_size == 1
        return is_on_one_chip and not (self.merges_adapter or other.merges_adapter) and base_of(self) == base_of(other)

    def adapter_notices(self) -> Iterator[str]:
        if self.adapter is None:
            return
        declared, base = adapters.declared_base(self.adapter), self.source.name
        yield from self.adapter_fit.notices
        if declared and Path(declared).name != Path(base).name and self.adapter.name != base:
            yield f"The adapter was trained on {declared}. It loads on {base}, but may not work as intended."
        if self.plan.quantize:
            yield "The adapter is merged before quantizing, and int8 rounds its smallest changes away."
        elif self.merges_adapter and self.plan.dtype != "float32":
            yield f"The adapter is merged before sharding, and {self.plan.dtype} rounds its smallest changes away."

    def planned(self, **changes: Any) -> Plan:
        """The sharding and memory that the model would have with these changes to the options."""
        options = replace(self.options, **changes)
        quantized = self.quantization
        if quantized and not quantized.expands:
            if _is_group(options, self.hardware):
                cause = f"{self.source.name} is quantized with {quantized.scheme}, which runs on one chip only."
                raise BadInput(cause, "Give --tp 1.")
            plan = make_plan(self._spec_for(replace(options, tp=1)), replace(self.hardware, tp_sizes=[1]), options)
        else:
            plan = make_plan(self._spec_for(options), self.hardware, options)
            plan = plan if plan.fits or plan.quantize else self._offering_int8(plan, options)
        if not quantized:
            return plan
        if plan.tp_size > 1:
            warning = f"# Use a copy with plain weights: transformers may cut {quantized.scheme} blocks apart."
            plan = replace(plan, snippet=f"{warning}\n{plan.snippet}")
        return replace(
            plan, quantization=quantized.scheme, quantized_bytes=quantized.stored_bytes, obstacle=quantized.obstacle
        )

    def on_the_plain_path(self) -> Plan:
        """The plan if the fast path fails, by which time the chips and the context can no longer change."""
        return self.planned(fast_path="off", context=self.plan.context, tp=self.plan.tp_size)

    def _offering_int8(self, plan: Plan, options: EngineOptions) -> Plan:
        """Add int8 to the advice of a plan that does not fit, if that would make it fit."""
        in_int8 = replace(options, quantize="int8")
        if not make_plan(self._spec_for(in_int8), self.hardware, in_int8).fits:
            return plan
        return replace(plan, advice=f"{plan.advice} With --quantize int8 it fits, at a small cost in accuracy.")

    def _spec_for(self, options: EngineOptions) -> ModelSpec:
        spec = self.sharded if _is_group(options, self.hardware) else self.alone
        return spec if options.quantize == "off" else spec.in_int8(self.int8_patterns)


def _is_group(options: EngineOptions, hardware: Hardware) -> bool:
    """Whether several ranks are certain. With `--tp auto` the planner may still choose several."""
    return hardware.hosts > 1 or options.tp not in ("auto", 1)


def prepare(
    options: EngineOptions, hardware: Hardware, adapter_commit: str | None = None, on_update: OnProgress | None = None
) -> LoadPlan:
    """Find the model and read its config. Its weights are downloaded only with `on_update`, to update a cached copy."""
    backend = backend_for(hardware)
    source, adapter = adapters.locate_with_base(
        options.model or backend.default_model, options, adapter_commit, on_update
    )
    files = fingerprints.take(one.name for one in (source, adapter) if one and one.commit is None)
    config = hf_config.read_config(source, options.trust_remote_code)
    quantized = quantization.examine(source, config, backend, _is_group(options, hardware))
    if quantized and not quantized.expands and options.quantize != "off":
        raise BadInput(f"{source.name} is already quantized with {quantized.scheme}.", "Leave out --quantize.")
    int8_patterns: set[str] = set()
    with_vision_tower = adapter is not None and adapters.needs_vision_tower(adapter)

    def skeleton(dtype: str) -> Any:
        trusted = options.trust_remote_code
        return hf_config.skeleton(copy.deepcopy(config), source.name, getattr(torch, dtype), trusted, with_vision_tower)

    fit = adapters.check(adapter, source, skeleton("float32")) if adapter else adapters.Fit()

    def spec(dtype: str, widen: bool = False) -> ModelSpec:
        """Build the model on the meta device. With `widen`, try to make it compute in float32 from bfloat16."""
        model, auto_class = skeleton(dtype), hf_config.auto_class(config, source.name, with_vision_tower).__name__
        if fit.vocabulary:
            embeddings.resize(model, fit.vocabulary)
        if fit.unties:
            embeddings.untie(model, model.get_output_embeddings())
        int8_patterns.update(map(wildcard, int8.weight_names(model)))
        widened = widen and backend.widen_bfloat16(model, sharded.layers_read_directly(model))
        return ModelSpec.from_model(model, source.name, auto_class, dtype, widened)

    alone = sharded = spec(backend.default_dtype() if options.dtype == "auto" else options.dtype)
    saved_as = config.dtype or config.get_text_config().dtype
    stored_as = saved_as if options.dtype == "auto" else getattr(torch, options.dtype)
    # Only the probe can tell which weights the model reads directly, and so needs in float32.
    can_widen = alone.was_probed and not (options.kernels or adapter or quantized)
    if backend.widens_bfloat16 and stored_as == torch.bfloat16 and can_widen:
        alone = spec("bfloat16", widen=True)
    if quantized and not quantized.expands:
        alone = sharded = dataclasses.replace(alone, weights=[Weight("", (quantized.stored_bytes,), 1)])
    return LoadPlan(
        options,
        hardware,
        source,
        adapter,
        fit,
        with_vision_tower,
        files,
        config,
        quantized,
        alone,
        sharded,
        int8_patterns,
    )
