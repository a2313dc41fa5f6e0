"""The results of `tpuchat inspect` and `tpuchat models list`, which the app reads back from their JSON."""

from typing import Any

from msgspec import Struct


class Module(Struct, frozen=True, gc=False):
    """One row of a model's module tree, which is listed depth first. A `*` in the path stands for any index."""

    path: str
    label: str
    depth: int
    repeats: int
    elements: int  # The total over all of its repeats.
    shape: list[int] | None = None  # None for a module that only holds others.
    dtype: str = ""
    style: str = ""
    shard_shape: list[int] | None = None
    first: str = ""  # The name of the first of the tensors in this row.


class AdapterTensor(Struct, frozen=True, gc=False):
    name: str
    shape: list[int]
    dtype: str


class AdapterDescription(Struct, frozen=True, kw_only=True):
    """What is known about a PEFT adapter from its config and tensor headers."""

    name: str
    kind: str  # peft's name for it, such as LORA.
    rank: int | None  # The default, from which the config's `rank_pattern` may set some modules apart.
    alpha: float | None
    targets: list[str]  # The modules that it has weights for, by their names within a layer.
    parameters: int
    tensors: list[AdapterTensor]
    modules: list[Module]  # Its tensors, with those that repeat across layers in one row.
    config: dict[str, Any]


class Description(Struct, frozen=True, kw_only=True):
    """What is known about a model from its config, tokenizer files and tensor headers."""

    model: str
    revision: str | None
    architecture: str
    parameters: int
    active_parameters: int
    layers: int
    layer_types: dict[str, int]
    heads: int | None
    kv_heads: int | None
    max_positions: int | None
    cache_bytes_per_token: int  # In bfloat16.
    tied_weights: bool
    quantization: str | None
    license: str | None
    vocabulary: int
    tokenizer: str | None
    bytes: int
    tp_size: int  # The number of ranks that the modules' styles and shard shapes assume.
    notices: list[str]
    modules: list[Module]
    config: dict[str, Any]
    generation_config: dict[str, Any]
    chat_template: str
    model_card: str
    adapter: AdapterDescription | None = None  # If there is one, the other fields describe its base.

    @property
    def stored_elements(self) -> int:
        """The number of values in the checkpoint. It is at least 1, so that it is safe to divide by."""
        return sum(module.elements for module in self.modules if module.depth == 0) or 1


class LocalModel(Struct, frozen=True):
    """A model in the Hub's cache or in a folder on this host."""

    model: str
    path: str
    bytes: int
    complete: bool  # Whether all of its weight files are present.
    fits: bool | None = None  # None until it has been planned, or if it cannot be.
    tp_size: int | None = None
    problem: str = ""
