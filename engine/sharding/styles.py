"""A parallel style that transformers lacks. Exported snippets copy this source, so it must not import tpuchat."""

from typing import Any

from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, TensorParallelLayer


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


ALL_PARALLEL_STYLES.register("local_kv_groups", LocalKVGroups())
