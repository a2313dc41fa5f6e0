"""The one place where devices differ."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FIRST_SPAN = 1024


@dataclass(frozen=True)
class Policy:
    backend: str
    eager_is_free: bool  # False on a TPU, where every eager operation is a compile.
    padded_chunks: tuple[int, ...]  # Prefill sizes to compile. With none, prefill runs eagerly at its exact size.
    layer_by_layer: bool  # Compile one layer for all layers, rather than the whole model.
    samples_on_chip: bool
    cache_copies: int  # torch_tpu does not donate the cache to a compiled step, so it lives twice.
    collectives: str
    draft_tokens: int = 0
    splits_at_collectives: bool = False
    decode_options: dict[str, Any] = field(default_factory=dict)

    def decode_spans(self, context: int) -> list[int]:
        """How much of the cache each decode step reads. The CPU's attention kernel skips what is masked by itself."""
        spans, span = [context], _FIRST_SPAN
        while not self.layer_by_layer and 2 * span <= context:
            spans.append(span)
            span *= 4
        return spans

    def compile(self, function: _Function, **options: Any) -> _Function:
        return cast(_Function, torch.compile(function, backend=self.backend, fullgraph=True, dynamic=False, **options))


POLICIES = {
    "tpu": Policy(
        backend="tpu",
        eager_is_free=False,
        padded_chunks=(32, 256),
        layer_by_layer=False,
        samples_on_chip=True,
        cache_copies=2,
        collectives="tpu_dist",
        splits_at_collectives=True,
    ),
    "cuda": Policy(
        backend="inductor",
        eager_is_free=True,
        padded_chunks=(),
        layer_by_layer=False,
        samples_on_chip=True,
        cache_copies=1,
        collectives="nccl",
        decode_options={"mode": "reduce-overhead"},  # A CUDA graph.
    ),
    "cpu": Policy(
        backend="inductor",
        eager_is_free=True,
        padded_chunks=(),
        layer_by_layer=True,
        samples_on_chip=False,
        cache_copies=1,
        collectives="gloo",
        draft_tokens=5,
    ),
}
