"""The flags that libtpu reads from the environment as it loads. This module is used before torch is imported."""

import os

from tpuchat.protocol.options import EngineOptions

# By default XLA runs a matmul of one row on the vector unit, where converting int8 takes longer than reading it.
_STRENGTH_REDUCTION = "xla_tpu_enable_dot_strength_reduction"


def set_libtpu_flags(options: EngineOptions) -> None:
    """Add what these options need to LIBTPU_INIT_ARGS. A flag that the user has set is left as it is."""
    given = os.environ.get("LIBTPU_INIT_ARGS", "")
    if options.quantize == "int8" and _STRENGTH_REDUCTION not in given:
        os.environ["LIBTPU_INIT_ARGS"] = f"{given} --{_STRENGTH_REDUCTION}=false".strip()
