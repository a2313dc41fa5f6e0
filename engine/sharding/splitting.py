"""Which of a model's modules can be split among ranks, and how. `patterns` gives each module's key in a tp_plan."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from tpuchat.engine.sharding import inferred_styles
from tpuchat.engine.sharding.probe import Heads, Probe


class Inferred(NamedTuple):
    """How to split a module that the model's own plan leaves out."""

    styles: dict[str, str]
    inner_size: int = 0  # Of each expert. The ranks have to divide it.


def groupable(seen: Probe, patterns: dict[nn.Module, str], config: Any) -> frozenset[str]:
    """The attention modules whose KV heads can be shared among ranks.

    unit_colwise cuts by the head size in the config, so the module must agree with the config in every layer.
    """
    try:
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        in_config = Heads(config.num_attention_heads, config.num_key_value_heads, size)
    except (AttributeError, RuntimeError):  # transformers raises the second where the layers differ.
        return frozenset()
    return _where_every(
        {module: patterns[module] for module in seen.heads},
        lambda module: seen.heads[module] == in_config and hasattr(module, "num_key_value_groups"),
    )


def splittable(seen: Probe, patterns: dict[nn.Module, str]) -> frozenset[str]:
    read_directly = seen.read_directly()

    def is_plain(module: nn.Module) -> bool:
        is_linear = isinstance(module, nn.Linear) and not type(module).__module__.startswith("transformers")
        is_table = (
            isinstance(module, nn.Embedding) and "Position" not in type(module).__name__ and not any(module.children())
        )
        return (is_linear or is_table) and module not in read_directly

    return _where_every(patterns, is_plain)


def inferred(seen: Probe, patterns: dict[nn.Module, str]) -> dict[str, Inferred]:
    """The styles for each module that holds the same well-known weights in every layer."""
    found = defaultdict(list)
    for module, pattern in patterns.items():
        styles, inner_size = inferred_styles.for_mlp(module), 0
        if module in seen.heads:
            styles = inferred_styles.for_attention(module, seen.heads[module])
        elif inferred_styles.is_experts(module):
            styles, inner_size = inferred_styles.for_experts(module) or ({}, 0)
        in_full = {f"{pattern}.{name}".removesuffix("."): style for name, style in styles.items()}
        found[pattern].append(Inferred(in_full, inner_size))
    return {
        pattern: first for pattern, (first, *rest) in found.items() if first.styles and rest.count(first) == len(rest)
    }


def unsplittable_blocks(
    seen: Probe, patterns: dict[nn.Module, str], default_rules: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """The modules that the model's own plan would break, each with the reason."""
    for module, pattern in patterns.items():
        if getattr(module, "activation_sparsity", 0):
            yield pattern, "this MLP takes a mean over its whole inner size"
        if isinstance(module, nn.Embedding) and any(module.children()):
            yield pattern, "this embedding also runs a layer of its own, which needs the whole vector"
        styles = {default_rules.get(f"{pattern}.{name}") for name, _ in module.named_children()}
        if "rowwise" in styles and len(styles) > 1 and not styles & {"colwise", "packed_colwise", "unit_colwise"}:
            yield pattern, "in some layers the model's own plan would split only the last projection of this block"
        for name, weight in module.named_parameters(recurse=False):
            is_by_head = module in seen.heads and weight.shape == (seen.heads[module].kv,)
            if is_by_head and "rowwise" in styles and f"{pattern}.{name}" not in default_rules:
                yield pattern, f"the model's own plan does not split {name}, which has a value for each head"


def _where_every(patterns: dict[nn.Module, str], holds: Callable[[Any], bool]) -> frozenset[str]:
    """The patterns for which a test holds in every layer."""
    return frozenset(patterns.values()) - {pattern for module, pattern in patterns.items() if not holds(module)}
