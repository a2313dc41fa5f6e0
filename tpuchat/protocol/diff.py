"""The result of `tpuchat diff`, which the app reads back from its JSON."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class TensorChange(Struct, frozen=True, kw_only=True, gc=False):
    """How a tensor that both checkpoints have differs between them. The norms are Frobenius norms."""

    name: str  # As BEFORE stores it.
    relative_change: float | None = None  # difference_norm / before_norm, or None if that is not a number.
    # These four are None if either side has a NaN or an infinity, or if the shapes cannot be compared.
    difference_norm: float | None = None
    before_norm: float | None = None
    after_norm: float | None = None
    max_difference: float | None = None
    compared_values: int = 0  # Of a resized embedding, those in the rows that both sides have.
    changed_values: int = 0
    before_non_finite: int = 0
    after_non_finite: int = 0
    before_shape: tuple[int, ...]
    after_shape: tuple[int, ...]
    before_dtype: str
    after_dtype: str
    # If both sides are adapters, the relative change that each makes to its own base.
    before_update: float | None = None
    after_update: float | None = None

    @property
    def is_finite(self) -> bool:
        return not (self.before_non_finite or self.after_non_finite)

    @property
    def is_changed(self) -> bool:
        return bool(self.changed_values) or self.before_shape != self.after_shape


class ValueChange(Struct, frozen=True):
    """A setting's two values. None stands for one that is not set."""

    before: Any
    after: Any


Changes = dict[str, ValueChange]  # By dotted key.


class TokenChanges(Struct, frozen=True):
    """A kind of change to the vocabulary: how many tokens it affects, and the first of them by id."""

    count: int
    first: list[str]


class Diff(Struct, frozen=True, kw_only=True):
    before: str
    after: str
    relative_change: float | None  # Of all the tensors that have norms, taken as one vector.
    tensors: list[TensorChange]
    added: list[str]
    removed: list[str]
    config: Changes
    generation_config: Changes
    adapter_config: Changes
    tokenizer: Changes | None  # None if a side has no tokenizer that can be read.
    tokens: dict[str, TokenChanges]  # Under "added", "removed" and "renumbered", where there are any.
    chat_template: list[str]  # The lines of a unified diff.
    notices: list[str]


def ratio(difference_norm: float, before_norm: float) -> float | None:
    """Return the relative change. It is None for a tensor that was all zeros and no longer is."""
    if before_norm:
        return difference_norm / before_norm
    return None if difference_norm else 0.0


def combined_change(changes: Sequence[TensorChange]) -> float | None:
    """Return the relative change of several tensors, taken as one vector. Those without norms are left out."""
    norms = [(one.difference_norm, one.before_norm or 0.0) for one in changes if one.difference_norm is not None]
    return ratio(*(math.hypot(*column) for column in zip(*norms, strict=True))) if norms else None
