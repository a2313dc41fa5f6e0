"""Compares the names and shapes of the stored weights with the model that the config describes."""

import logging
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from tpuchat.catalog import weight_files
from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check.reporting import collect
from tpuchat.engine.loading import dequantize, hf_config, load_report, quantization
from tpuchat.engine.loading.checkpoint import Checkpoint
from tpuchat.engine.loading.state_dict import StateDict
from tpuchat.engine.loading.tokenizer_files import LocatedModel
from tpuchat.engine.sharding.model_spec import wildcard
from tpuchat.errors import summarize
from tpuchat.text import listing, plural, shape

log = logging.getLogger(__name__)

_PACKED_WEIGHTS = ("weight", "qweight", "weight_packed", "W_q", "codes")  # As the quantizers name them.
_SAVE_AGAIN = "Save the model again, with the config that it was trained with."


def check(model: LocatedModel, with_vision_tower: bool) -> list[Finding]:
    if model.source.gguf or weight_files.are_by_rank(model.source.weight_files()):
        message = "Only loading can tell whether weights in this format are those that the config asks for."
        return [Finding("ok", "keys", f"Not compared. {message}")]
    if_none = "The stored weights are those that the config asks for."
    return collect("keys", _faults(model, with_vision_tower), if_none)


def _faults(model: LocatedModel, with_vision_tower: bool) -> Iterator[Finding]:
    source, config, trusted = model.source, model.config, model.options.trust_remote_code
    checkpoint = Checkpoint(source, config, trusted, expands=True, with_vision_tower=with_vision_tower)
    for notice in checkpoint.notices:
        fix = "transformers itself would not find these weights. Unwrap the model before you call save_pretrained."
        yield Finding("warning", "keys", notice, fix)
    state = checkpoint.state
    if gaps := _missing_from_experts(state):
        yield Finding("error", "keys", f"Missing from some experts: {listing(gaps)}.", _SAVE_AGAIN)
        return
    on_meta = {key: tensor.on_meta() for key, tensor in state.items()}
    packed = _packed_layers(state) if (settings := quantization.settings_of(config)) else {}
    yield from _missing_scales(packed, is_expanded=settings.get("quant_method") in dequantize.METHODS)
    try:
        report = checkpoint.load_on_meta(_with_stand_ins(on_meta, packed))
    except Exception as error:  # A conversion may need real values, or may have met weights that do not fit together.
        log.info("The weights of %s cannot be checked on the meta device", source.name, exc_info=True)
        message = f"They cannot be compared with the config without loading the model: {summarize(error, 200)}"
        yield Finding("warning", "keys", message, f"See whether it loads: tpuchat ask hello -m {source.name}")
        return
    if packed:  # A stand-in has no true shape.
        report["mismatched_keys"] = [
            one for one in report["mismatched_keys"] if one[0] in state and one[0].rpartition(".")[0] not in packed
        ]
    yield from _of_report(report, load_report.advice(report, not trusted and hf_config.has_own_code(config)))
    load_report.require_no_ignored_scales(report, source.name, state)


def _of_report(report: load_report.Report, fix: str) -> Iterator[Finding]:
    if missing := sorted(report["missing_keys"]):
        message = f"{plural(len(missing), 'weight')} missing, which transformers would make up: {listing(missing)}."
        yield Finding("error", "keys", message, fix)
    if mismatched := sorted(report["mismatched_keys"]):
        sizes = [f"{name} is {shape(saved)}, not {shape(wanted)}" for name, saved, wanted in mismatched]
        message = f"{plural(len(sizes), 'weight')} of another size than the config's: {listing(sizes, '; ')}."
        yield Finding("error", "keys", message, fix)
    unused = load_report.unused_keys(report)
    if extra := [key for key in unused if not load_report.VALUE_HEAD.match(key)]:
        message = f"{plural(len(extra), 'extra weight')}, which the config has no place for: {listing(extra)}."
        yield Finding("warning", "keys", message, fix)
    if value_head := list(filter(load_report.VALUE_HEAD.match, unused)):
        message = f"A value head is left over from reinforcement learning: {listing(value_head)}."
        yield Finding("warning", "keys", message, "Writing text does not use it. Save the policy alone to drop it.")


def _missing_from_experts(state: StateDict) -> list[str]:
    """Name the weights that one expert of a layer lacks and another has. transformers fails as it stacks those."""
    layers: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for key in state:
        layer, _, rest = key.partition(".experts.")
        index, _, part = rest.partition(".")
        if index.isdecimal():
            layers[layer][int(index)].add(part)
    gaps = []
    for layer, experts in layers.items():
        parts = set().union(*experts.values())
        gaps += [f"{layer}.experts.{index}.{part}" for index, own in experts.items() for part in sorted(parts - own)]
    return gaps


def _packed_layers(state: StateDict) -> dict[str, set[str]]:
    """Return each quantized layer with the names of its parts, such as its scales. Its bias is not one of them."""
    layers: dict[str, set[str]] = {}
    for key, tensor in state.items():
        layer, _, name = key.rpartition(".")
        if name in _PACKED_WEIGHTS and tensor.dtype.startswith(("I", "U", "F8", "F4")):
            layers[layer] = set()
    for key in state:
        layer = key
        while layer and layer not in layers:
            layer = layer.rpartition(".")[0]
        if layer and key != f"{layer}.bias":
            layers[layer].add(key.removeprefix(f"{layer}."))
    return layers


def _missing_scales(packed: dict[str, set[str]], is_expanded: bool) -> Iterator[Finding]:
    """With `is_expanded`, every layer that had its scales is a plain one by now."""
    usual: dict[str, set[str]] = defaultdict(set)
    for layer, parts in packed.items():
        usual[wildcard(layer)] |= parts
    lacking = [layer for layer, parts in packed.items() if is_expanded or parts != usual[wildcard(layer)]]
    if lacking:
        message = f"Quantized layers whose scales or other parts are missing: {listing(lacking)}."
        yield Finding("error", "keys", message, "Quantize the model again, or copy all of its files.")


def _with_stand_ins(on_meta: dict[str, Tensor], packed: dict[str, set[str]]) -> dict[str, Tensor]:
    """Replace the parts of each quantized layer with one plain weight, so that no quantizer is needed."""
    parts = {f"{layer}.{part}" for layer, names in packed.items() for part in names}
    stand_ins = {f"{layer}.weight": torch.empty(2, 2, device="meta") for layer in packed}
    return {key: tensor for key, tensor in on_meta.items() if key not in parts} | stand_ins
