"""Python that loads a model with plain transformers, sharded as a plan says."""

import inspect

from tpuchat.engine.sharding import styles, valid_layouts
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.protocol.records import Plan


def loading_snippet(spec: ModelSpec, plan: Plan, overrides: dict[str, str] | None) -> str:
    lines = [f"# Run with: torchrun --nproc-per-node {plan.tp_size} this_file.py"]
    if valid_layouts.LOCAL_GROUPS in (overrides or {}).values():
        lines += [inspect.getsource(styles).partition('"""\n\n')[2].replace("  # type: ignore[misc]", "")]
    if spec.quantize:
        lines += [f"# This loads the weights in {plan.dtype}. Only tpuchat itself turns them into {spec.quantize}."]
    table = "".join(f"        {pattern!r}: {style!r},\n" for pattern, style in (overrides or {}).items())
    lines += [
        f"from transformers import {spec.auto_class}, DistributedConfig\n",
        "distributed_config = DistributedConfig(",
        f"    tp_size={plan.tp_size},",
        *([f"    tp_plan={{\n{table}    }},"] if overrides else []),
        ")",
        f"model = {spec.auto_class}.from_pretrained(",
        f"    {spec.name!r}, dtype={plan.dtype!r}, distributed_config=distributed_config",
        ")\n",
    ]
    return "\n".join(lines)
