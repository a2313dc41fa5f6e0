"""What the planner needs to know about a model, as plain data, so that trying a plan builds no model."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from tpuchat.engine.decoder_layers import decoder_layers
from tpuchat.engine.runtime.cache_layout import CacheTensor
from tpuchat.engine.runtime.ring_cache import ring_lengths
from tpuchat.engine.runtime.support import rope_switch
from tpuchat.engine.sharding import inferred_styles, probe, splitting
from tpuchat.engine.sharding.conversions import converts_whole
from tpuchat.engine.sharding.probe import Heads, Probe

Kind = Literal["linear", "embedding", "experts", "parameter", "other"]


def wildcard(name: str) -> str:
    """The form that tp_plan keys take: model.layers.*.mlp for model.layers.7.mlp."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


@dataclass(frozen=True)
class Weight:
    pattern: str
    shape: tuple[int, ...]
    itemsize: int
    share_read: float = 1  # The fraction that one token reads: part of a stack of experts, none of an embedding.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Cached(NamedTuple):
    """One tensor of the cache."""

    tensor: CacheTensor
    ring_length: int | None  # The most positions that its layer keeps, if that has a sliding window.
    attention: str | None  # The pattern of the attention module of its layer.


@dataclass(frozen=True)
class ModelSpec:
    name: str
    auto_class: str
    dtype: str
    widened: bool  # Stored in bfloat16, computed in float32.
    was_probed: bool  # False if the model cannot run on the meta device, so its heads and cache are guesses.
    kinds: dict[str, Kind]  # Every module and parameter, by pattern.
    weights: list[Weight]
    default_rules: dict[str, str]
    tied: tuple[str, str] | None  # The embedding and the output layer, if they are one tensor.
    attention: dict[str, set[Heads]]  # The attention modules, by pattern. Layers may differ in their heads.
    heads: list[Heads]  # The same, in the order of the layers.
    groupable: frozenset[str]  # Attention modules that read `num_key_value_groups`.
    inferred: dict[str, splitting.Inferred]  # By the pattern of the module.
    splittable: frozenset[str]  # Plain linear layers and embeddings, which can each be split by themselves.
    read_directly: frozenset[str]  # Layers whose weights the model may use without calling them.
    unsplittable_blocks: dict[str, str]  # Modules that the model's own plan would break, each with the reason.
    cache: list[Cached]
    activation_itemsize: int
    vocabulary: int
    parameters: int
    active_parameters: int  # Those that one token uses.
    max_positions: int | None
    rope_switch_length: int | None  # Past this, the model rescales its positions and the static loop cannot serve it.
    rearranges_weights: bool  # Whether transformers converts some of them as it loads, in a way that sharding breaks.
    quantize: str | None = None

    @property
    def share_read_by_a_token(self) -> float:
        return sum(one.bytes * one.share_read for one in self.weights) / sum(one.bytes for one in self.weights)

    @property
    def share_in_int8(self) -> float:
        """The fraction of the parameters that one token reads that are in int8."""
        read = [(math.prod(one.shape) * one.share_read, one.itemsize) for one in self.weights]
        return sum(count for count, itemsize in read if itemsize == 1) / sum(count for count, _ in read)

    def in_int8(self, patterns: set[str]) -> Self:
        """The same model with the weights of these patterns in int8. A tied output layer gets a copy of its own."""
        weights = [replace(one, itemsize=1) if one.pattern in patterns else one for one in self.weights]
        if self.tied and (head := f"{self.tied[1]}.weight") in patterns:
            embedding = f"{self.tied[0]}.weight"
            for shared in (one for one in self.weights if one.pattern in (embedding, head)):  # It is listed only once.
                weights = [one for one in weights if one.pattern != shared.pattern]
                weights.append(replace(shared, pattern=embedding, share_read=0))
                weights.append(replace(shared, pattern=head, itemsize=1))
        return replace(self, weights=weights, quantize="int8")

    def layers_read_directly(self, model: Any) -> set[nn.Module]:
        return {module for path, module in model.named_modules() if wildcard(path) in self.read_directly}

    def in_bfloat16(self) -> Self:
        """The same model with its matrices in 16 bits. Devices differ in what else they keep in float32."""
        weights = [replace(one, itemsize=min(one.itemsize, 2)) if len(one.shape) > 1 else one for one in self.weights]
        return replace(self, weights=weights)

    @classmethod
    def from_model(cls, model: Any, name: str, auto_class: str, dtype: str, widened: bool) -> Self:
        """Read the spec from a model on the meta device, which has been converted as the real one will be."""
        config = model.config.get_text_config()
        patterns = {module: wildcard(path) for path, module in model.named_modules() if path}
        probed = probe.run(model)
        seen = probed or _guess_from_config(model, config)
        seen.heads = seen.heads or _guess_from_config(model, config).heads  # Older models bypass the interface.
        attention = defaultdict(set)
        for module, heads in seen.heads.items():
            attention[patterns[module]].add(heads)
        kinds = {wildcard(path): _kind(module) for path, module in model.named_modules(remove_duplicate=False) if path}
        kinds |= {wildcard(name): "parameter" for name, _ in model.named_parameters(remove_duplicate=False)}
        in_float32 = [re.compile(glob.replace("*", ".*")) for glob in _kept_in_float32(model, getattr(torch, dtype))]
        embedding = model.get_input_embeddings()
        tied, weights = _tied(model, embedding), []
        for path, weight in model.named_parameters():
            itemsize = 4 if any(pattern.search(path) for pattern in in_float32) else weight.itemsize
            owner = model.get_submodule(path.rpartition(".")[0])
            is_looked_up = isinstance(owner, nn.Embedding) and not (tied and weight is embedding.weight)
            share_read = 0 if is_looked_up else _active_share(owner, seen, config)
            weights.append(Weight(wildcard(path), tuple(weight.shape), itemsize, share_read))
        default_rules = {pattern: style for pattern, style in (model.tp_plan or {}).items() if pattern in kinds}
        limit = getattr(config, "max_position_embeddings", None)
        return cls(
            name=name,
            auto_class=auto_class,
            dtype=dtype,
            widened=widened,
            was_probed=probed is not None,
            kinds=kinds,
            weights=weights,
            default_rules=default_rules,
            tied=tied,
            attention=dict(attention),
            heads=list(seen.heads.values()),
            groupable=splitting.groupable(seen, patterns, config),
            inferred=splitting.inferred(seen, patterns),
            splittable=splitting.splittable(seen, patterns),
            read_directly=frozenset(patterns[module] for module in seen.read_directly() if module in patterns),
            unsplittable_blocks=dict(splitting.unsplittable_blocks(seen, patterns, default_rules)),
            cache=_cached(model, seen, patterns),
            activation_itemsize=4 if widened else getattr(torch, dtype).itemsize,
            vocabulary=config.vocab_size,
            parameters=sum(math.prod(weight.shape) for weight in weights),
            active_parameters=sum(round(math.prod(weight.shape) * (weight.share_read or 1)) for weight in weights),
            max_positions=limit if limit and limit > 0 else None,  # XLNet says -1 for no limit.
            rope_switch_length=rope_switch(config),
            rearranges_weights=any(map(converts_whole, get_model_conversion_mapping(model, add_legacy=False))),
        )


def _kept_in_float32(model: Any, dtype: torch.dtype) -> list[str]:
    return list(model._get_dtype_plan(dtype))


def _active_share(module: nn.Module, seen: Probe, config: Any) -> float:
    """The share of a module's own parameters that one token uses."""
    if not inferred_styles.is_experts(module):
        return 1
    chosen: int | None = seen.experts_chosen.get(module) or getattr(config, "num_experts_per_tok", None)
    return min(chosen / len(next(module.parameters())), 1) if chosen else 1


def _kind(module: nn.Module) -> Kind:
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Embedding):
        return "embedding"
    return "experts" if inferred_styles.is_experts(module) else "other"


def _tied(model: Any, embedding: nn.Module) -> tuple[str, str] | None:
    head = model.get_output_embeddings()
    if head is None or head.weight is not embedding.weight:
        return None
    names = {module: name for name, module in model.named_modules()}
    return names[embedding], names[head]


def _guess_from_config(model: Any, config: Any) -> Probe:
    """For a model that cannot be probed, take each layer for plain attention."""
    guess, layers = Probe(called=set(model.modules())), decoder_layers(model) or ()
    if not (query := getattr(config, "num_attention_heads", None)):
        return guess
    kv = getattr(config, "num_key_value_heads", None) or query
    heads = Heads(query, kv, getattr(config, "head_dim", None) or config.hidden_size // query)
    for index, layer in enumerate(layers):
        guess.heads |= {module: heads for module in layer.modules() if hasattr(module, "is_causal")}
        for attribute in ("keys", "values"):
            guess.cache.append(CacheTensor(index, attribute, None, (1, kv, 1, heads.size), model.dtype))
    return guess


def _cached(model: Any, seen: Probe, patterns: dict[nn.Module, str]) -> list[Cached]:
    rings = dict(enumerate(ring_lengths(model.config)))
    by_layer = {getattr(module, "layer_idx", None): patterns[module] for module in seen.heads}
    # A model that runs its layers several times has more layers in its cache than it has modules.
    first = next(iter(by_layer.values()), None)
    return [Cached(tensor, rings.get(tensor.layer), by_layer.get(tensor.layer, first)) for tensor in seen.cache]
