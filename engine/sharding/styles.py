"""Parallel styles that transformers lacks. Exported snippets copy this source, so it must not import tpuchat."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, MoeExpertsParallel, TensorParallelLayer


class LocalKVGroups(TensorParallelLayer):  # type: ignore[misc]
    """Sets the number of query heads per KV head to what one rank holds.

    With fewer KV heads than ranks, each rank holds one KV head, which all of its query heads share.
    """

    def install_forward(self, module: Any, mesh: Any, *, config: Any = None, mesh_manager: Any = None) -> Any:
        heads, kv_heads, ranks = config.num_attention_heads, config.num_key_value_heads, mesh.size()
        if heads % ranks or (ranks % kv_heads and kv_heads % ranks):
            raise ValueError(f"{heads} heads and {kv_heads} KV heads do not line up on {ranks} ranks")
        module.num_key_value_groups = (heads // ranks) // max(kv_heads // ranks, 1)
        return module


class ExpertsWithBias(MoeExpertsParallel):  # type: ignore[misc]
    """Like moe_tp_experts. The ranks' outputs are summed, so each adds only its share of the last bias."""

    @contextmanager
    def context_around_forward(self, module: Any, mesh: Any) -> Iterator[None]:
        with super().context_around_forward(module, mesh):
            bias = module._parameters["down_proj_bias"]
            module._parameters["down_proj_bias"] = bias / mesh.size()
            try:
                yield
            finally:
                module._parameters["down_proj_bias"] = bias


ALL_PARALLEL_STYLES.register("local_kv_groups", LocalKVGroups())
ALL_PARALLEL_STYLES.register("moe_tp_experts_with_bias", ExpertsWithBias())
