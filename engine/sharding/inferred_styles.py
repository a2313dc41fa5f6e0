"""The parallel styles for modules that a model's own tp_plan leaves out, told from the weights that they hold."""

from typing import Any

from torch import nn

from tpuchat.engine.sharding.probe import Heads

Styles = dict[str, str]  # By the name of a weight or layer inside the module. "" stands for the module itself.
EXPERTS_WITH_BIAS = "moe_tp_experts_with_bias"
PROJECTIONS = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
_MLP = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}


def is_experts(module: nn.Module) -> bool:
    """Whether the module holds a stack of matrices for each projection, with one matrix for each expert."""
    return any(weight.ndim == 3 and "down" in name for name, weight in module.named_parameters(recurse=False))


def for_experts(experts: Any) -> tuple[Styles, int] | None:
    """Split every expert along its inner size. Returns the styles and that size, or None for an unknown layout."""
    shapes = {name: weight.shape for name, weight in experts.named_parameters()}
    up = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {up, "down_proj", f"{up}_bias", "down_proj_bias"}
    # A norm after each expert would see only one rank's part of that expert's output.
    if not hasattr(experts, "_apply_gate") or experts.has_post_expert_norm or not shapes.keys() <= known:
        return None
    # "colwise" cuts a weight's last axis but one, and "rowwise" its last. "packed" cuts two halves alike.
    packed = "packed_" if experts.has_gate and experts.is_concatenated else ""
    up_style, down_style = ("rowwise", "colwise") if experts.is_transposed else ("colwise", "rowwise")
    styles = {up: packed + up_style, "down_proj": down_style, "": "moe_tp_experts"}
    if experts.has_bias:
        styles |= {f"{up}_bias": f"{packed}rowwise", "": EXPERTS_WITH_BIAS}
    return styles, shapes["down_proj"][1 if experts.is_transposed else 2]


def for_attention(module: nn.Module, heads: Heads) -> Styles:
    """Split plain attention by its heads, with its sinks if it has any. Empty if it holds anything else."""
    others = {name: weight.shape for name, weight in module.named_parameters() if _owner(name) not in PROJECTIONS}
    has_sinks = others.pop("sinks", None) == (heads.query,)
    if others or not _has_linears(module, PROJECTIONS):
        return {}
    return PROJECTIONS | ({"sinks": "colwise", "": "local_params"} if has_sinks else {})


def for_mlp(module: nn.Module) -> Styles:
    """Split a plain gated MLP by its inner size. Empty for any other module."""
    holds_nothing_else = all(_owner(name) in _MLP for name, _ in module.named_parameters())
    return dict(_MLP) if _has_linears(module, _MLP) and holds_nothing_else else {}


def _has_linears(module: nn.Module, names: Styles) -> bool:
    return all(isinstance(module._modules.get(name), nn.Linear) for name in names)


def _owner(name: str) -> str:
    return name.partition(".")[0]
