"""What the planner needs to know about a model, as plain data, so that trying a plan builds no model."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import nn
from transformers import DynamicCache
from transformers.cache_utils import get_layer_types_and_kwargs

from tpuchat.engine.runtime.kv_cache import STATE_COPIES
from tpuchat.engine.runtime.ring_cache import ring_lengths
from tpuchat.engine.runtime.support import rope_switch

Kind = Literal["linear", "embedding", "experts", "parameter", "other"]
_NO_KEYS = ("dummy", "conv", "linear_attention")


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


@dataclass(frozen=True)
class Heads:
    """One layer's attention."""

    query: int
    kv: int
    size: int
    cached_per_token: int  # Numbers that each KV head keeps for each token.
    ring_length: int | None  # The most positions that it keeps, if it has a sliding window.


@dataclass(frozen=True)
class ModelSpec:
    name: str
    auto_class: str
    dtype: str
    widened: bool  # Stored in bfloat16, computed in float32.
    kinds: dict[str, Kind]  # Every module and parameter, by pattern.
    weights: list[Weight]
    default_rules: dict[str, str]
    tied: tuple[str, str] | None  # The embedding and the output layer, if they are one tensor.
    heads: list[Heads]
    groupable: frozenset[str]  # Attention modules that read `num_key_value_groups`.
    cache_itemsize: int
    state_bytes: int  # Recurrent state and its checkpoints.
    vocabulary: int
    parameters: int
    active_parameters: int  # Those that one token uses.
    max_positions: int | None
    rope_switch_length: int | None  # Past this, the model rescales its positions and the static loop cannot serve it.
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

    @classmethod
    def from_model(cls, model: Any, name: str, auto_class: str, dtype: str, widened: bool) -> Self:
        """Read the spec from a model on the meta device, which has been converted as the real one will be."""
        config = model.config.get_text_config()
        kinds = {wildcard(name): _kind(module) for name, module in model.named_modules() if name}
        kinds |= {wildcard(name): "parameter" for name, _ in model.named_parameters(remove_duplicate=False)}
        in_float32 = [re.compile(glob.replace("*", ".*")) for glob in _kept_in_float32(model, getattr(torch, dtype))]
        embedding = model.get_input_embeddings()
        tied, weights = _tied(model, embedding), []
        for path, weight in model.named_parameters():
            itemsize = 4 if any(pattern.search(path) for pattern in in_float32) else weight.itemsize
            share_read = 0 if weight is embedding.weight and not tied else _active_share(path, weight, config)
            weights.append(Weight(wildcard(path), tuple(weight.shape), itemsize, share_read))
        return cls(
            name=name,
            auto_class=auto_class,
            dtype=dtype,
            widened=widened,
            kinds=kinds,
            weights=weights,
            default_rules={pattern: style for pattern, style in (model.tp_plan or {}).items() if pattern in kinds},
            tied=tied,
            heads=_heads(config, ring_lengths(model.config)),
            groupable=_groupable(model, config),
            cache_itemsize=4 if widened else getattr(torch, dtype).itemsize,
            state_bytes=_state_bytes(model, config),
            vocabulary=config.vocab_size,
            parameters=sum(math.prod(weight.shape) for weight in weights),
            active_parameters=sum(round(math.prod(weight.shape) * (weight.share_read or 1)) for weight in weights),
            max_positions=getattr(config, "max_position_embeddings", None),
            rope_switch_length=rope_switch(config),
        )


def _kept_in_float32(model: Any, dtype: torch.dtype) -> list[str]:
    return list(model._get_dtype_plan(dtype))


def _active_share(path: str, weight: torch.Tensor, config: Any) -> float:
    """The share of a weight's parameters that one token uses."""
    chosen: int | None = getattr(config, "num_experts_per_tok", None)
    is_stack_of_experts = ".experts." in path and weight.ndim == 3
    return chosen / len(weight) if chosen and is_stack_of_experts else 1


def _kind(module: nn.Module) -> Kind:
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Embedding):
        return "embedding"
    # Only the common layout, two stacked matrices with no bias, is proven to split.
    own = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
    stacked = own.keys() == {"gate_up_proj", "down_proj"} and not getattr(module, "is_transposed", False)
    if stacked and getattr(module, "is_concatenated", True) and own["gate_up_proj"][1] == 2 * own["down_proj"][-1]:
        return "experts"
    return "other"


def _tied(model: Any, embedding: nn.Module) -> tuple[str, str] | None:
    head = model.get_output_embeddings()
    if head is None or head.weight is not embedding.weight:
        return None
    names = {module: name for name, module in model.named_modules()}
    return names[embedding], names[head]


def _heads(config: Any, rings: list[int | None]) -> list[Heads]:
    heads = []
    kinds = get_layer_types_and_kwargs(config)[0]
    for kind, layer, ring_length in zip(kinds, config.per_layer_config, rings, strict=False):
        query = getattr(layer, "num_attention_heads", 0)
        if kind in _NO_KEYS or not query:
            continue
        size = getattr(layer, "head_dim", None) or layer.hidden_size // query
        kv = getattr(layer, "num_key_value_heads", None) or (1 if getattr(layer, "multi_query", False) else query)
        cached = 2 * size
        if getattr(layer, "kv_lora_rank", None):  # Latent attention has keys and values of different sizes.
            cached = layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim
        heads.append(Heads(query, kv, size, cached, ring_length))
    return heads


def _groupable(model: Any, config: Any) -> frozenset[str]:
    """The attention modules whose KV heads can be shared among ranks.

    unit_colwise cuts by the head size in the config, so the module must agree with the config in every layer.
    """
    verdicts = defaultdict(list)
    for name, module in model.named_modules():
        if hasattr(module, "num_key_value_groups") and hasattr(module, "k_proj"):
            size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            kv = getattr(config, "num_key_value_heads", 0)
            verdicts[wildcard(name)].append(getattr(module.k_proj, "out_features", 0) == kv * size)
    return frozenset(pattern for pattern, agree in verdicts.items() if all(agree))


def _state_bytes(model: Any, config: Any) -> int:
    """The bytes of recurrent state. Configs name its sizes in many ways, so we run one token on the meta device."""
    if not any(kind.startswith(("conv", "linear", "hybrid")) for kind in get_layer_types_and_kwargs(config)[0]):
        return 0
    cache = DynamicCache(config=model.config)
    try:
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device="meta"), cache=cache, use_cache=True)
    except (RuntimeError, NotImplementedError, TypeError):  # It needs real data. State is small beside the weights.
        return 0
    states = [
        state
        for layer in cache.layers
        for kind in ("conv_states", "recurrent_states")
        for state in getattr(layer, kind, {}).values()
        if state is not None
    ]
    return STATE_COPIES * sum(math.prod(state.shape) * state.itemsize for state in states)
