"""A mixture of experts for one token, which reads only the experts that the router chose.

On a TPU, transformers' `grouped_mm` transposes and reads every expert. A slice for each chosen expert fuses into its
matmul instead.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tpuchat.engine.backends import int8
from tpuchat.engine.backends.overriding import overridden


def active_experts(experts: Any, hidden: Tensor, expert_ids: Tensor, shares: Tensor) -> Tensor:
    """hidden and the result: [1, hidden size]. expert_ids and shares: [1, experts chosen]."""
    outputs = []
    for expert_id, share in zip(expert_ids[0].split(1), shares[0], strict=True):
        if experts.has_gate:
            inner = experts._apply_gate(_project(experts, "gate_up_proj", expert_id, hidden))
        else:
            inner = experts.act_fn(_project(experts, "up_proj", expert_id, hidden))
        output = _project(experts, "down_proj", expert_id, inner)
        if experts.has_post_expert_norm:
            output = experts._apply_post_expert_norm(output, expert_id)
        outputs.append(output.float() * share)
    total: Tensor = sum(outputs[1:], outputs[0])
    return total.to(hidden.dtype)


def _project(experts: Any, name: str, expert_id: Tensor, x: Tensor) -> Tensor:
    """Apply one expert's matrix from the stack called `name`."""
    if quantized := int8.stored(experts, name):
        weight, scales = (stack.index_select(0, expert_id)[0] for stack in quantized)
        output: Tensor = experts.multiply(x, weight.T if experts.is_transposed else weight, scales.flatten())
    else:
        weight = getattr(experts, name).index_select(0, expert_id)[0]
        output = x @ weight if experts.is_transposed else F.linear(x, weight)
    if experts.has_bias:
        output = output + getattr(experts, f"{name}_bias").index_select(0, expert_id)
    return output


def installed(model: Any) -> AbstractContextManager[None]:
    """Run the model's experts with `active_experts`. This is only for steps of one token."""
    return overridden(ALL_EXPERTS_FUNCTIONS, model.config.get_text_config()._experts_implementation, active_experts)
