"""What each parallel style of a tp_plan does, in a sentence. The planner and the app both show these."""

MEANINGS = {
    "colwise": "Each chip computes its share of the outputs, and passes that share on",
    "rowwise": "Each chip takes its share of an input that is already split, and the results are summed",
    "colwise_gather_output": "Each chip computes its share of the outputs, and the shares are then gathered",
    "rowwise_split_input": "The whole input is split among the chips, and the results are summed",
    "unit_colwise": "Each chip holds whole heads, so with too few heads several chips hold the same one",
    "packed_colwise": "The weight is two fused halves, and each chip holds the same columns of both",
    "packed_rowwise": "The weight is two fused halves, and each chip holds the same rows of both",
    "embedding_rowwise": "Each chip holds its share of the vocabulary, and the lookups are summed",
    "embedding_colwise": "Each chip holds a slice of every token's vector, and the slices are gathered",
    "replicate": "Every chip holds the whole weight, which takes more memory and no communication",
    "replicated_with_grad_allreduce": "Every chip holds the whole weight. It differs from replicate only in training",
    "local_kv_groups": "Tells attention how many of each chip's query heads share one KV head",
    "local_params": "Lets the module use each chip's own part of its parameters",
    "moe_tp_experts": "Each chip runs its part of every expert, and the results are summed",
    "moe_tp_experts_with_bias": "Each chip runs its part of every expert, and the results are summed with one bias",
    "all_reduce": "The chips' partial outputs of this module are summed",
}
MEANINGS |= {"colwise_rep": MEANINGS["colwise_gather_output"], "rowwise_rep": MEANINGS["rowwise_split_input"]}


def meaning(style: str) -> str:
    """Return a whole sentence that explains any style."""
    return MEANINGS.get(style, "This is a special style of transformers for this kind of module") + "."
