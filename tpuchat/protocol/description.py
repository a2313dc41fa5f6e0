"""What `tpuchat inspect` and `tpuchat models list` report, as the app reads it back."""

from typing import Any

from msgspec import Struct


class Module(Struct, frozen=True, gc=False):
    """A row of the tree, in depth-first order. A `*` in its path stands for every number."""

    path: str
    label: str
    depth: int
    repeats: int
    elements: int  # Of all its repeats.
    shape: list[int] | None = None  # None for a module that only holds others.
    dtype: str = ""
    style: str = ""
    shard_shape: list[int] | None = None
    first: str = ""  # The name of the first tensor that the row stands for.


class Description(Struct, frozen=True, kw_only=True):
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
    tp_size: int  # What the styles and shard shapes are for.
    notices: list[str]
    modules: list[Module]
    config: dict[str, Any]
    generation_config: dict[str, Any]
    chat_template: str
    model_card: str

    @property
    def stored_elements(self) -> int:
        """What a module's share is of. Never zero."""
        return sum(module.elements for module in self.modules if module.depth == 0) or 1


class LocalModel(Struct, frozen=True):
    model: str
    path: str
    bytes: int
    complete: bool
    fits: bool | None = None  # None until it has been planned, or if it cannot be.
    tp_size: int | None = None
    problem: str = ""
