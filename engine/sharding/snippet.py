"""Python that loads a model with plain transformers, sharded as a plan says."""

import inspect
import textwrap
from types import ModuleType

from tpuchat.engine.sharding import conversions, styles, valid_layouts
from tpuchat.engine.sharding.inferred_styles import EXPERTS_WITH_BIAS
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.protocol.records import Plan


def loading_snippet(spec: ModelSpec, plan: Plan, overrides: dict[str, str] | None) -> str:
    lines = [f"# Run with: torchrun --nproc-per-node {plan.tp_size} this_file.py"]
    if {valid_layouts.LOCAL_GROUPS, EXPERTS_WITH_BIAS} & set((overrides or {}).values()):
        lines.append(_source_of(styles))
    load = (
        f"model = {spec.auto_class}.from_pretrained(\n"
        f"    {spec.name!r}, dtype={plan.dtype!r}, distributed_config=distributed_config\n"
        ")\n"
    )
    if spec.rearranges_weights and plan.tp_size > 1:
        lines.append(_source_of(conversions))
        load = f"with converting_before_sharding():\n{textwrap.indent(load, '    ')}"
    if spec.quantize:
        lines.append(f"# This loads the weights in {plan.dtype}. Only tpuchat itself turns them into {spec.quantize}.")
    table = "".join(f"        {pattern!r}: {style!r},\n" for pattern, style in (overrides or {}).items())
    lines += [
        f"from transformers import {spec.auto_class}, DistributedConfig\n",
        "distributed_config = DistributedConfig(",
        f"    tp_size={plan.tp_size},",
        *([f"    tp_plan={{\n{table}    }},"] if overrides else []),
        ")",
        load,
    ]
    return "\n".join(lines)


def _source_of(module: ModuleType) -> str:
    """The module's code, without its docstring and the comments for mypy."""
    return inspect.getsource(module).partition('"""\n\n')[2].replace("  # type: ignore[misc]", "")
