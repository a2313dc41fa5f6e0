"""python -m benchmarks.self_check: how well the check of a program tells rounding from a fault, on real weights.

Each model runs a TPU's steps on the CPU, in bfloat16: once as they are, and once with decode's cache writes lost.
"""

import logging
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import SMOL
from tests.support import backends
from tests.support.loop import Loop
from tpuchat.engine.runtime.self_check import SelfCheck

MODELS = (
    SMOL,
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)


def largest_error(name: str, backend: Any) -> float:
    """The largest error that the warm-up's checks meet."""
    measure, errors = SelfCheck._typical_error, []

    def record(check: SelfCheck, logits: torch.Tensor, expected: torch.Tensor) -> float:
        errors.append(measure(check, logits, expected))
        return errors[-1]

    with patch.object(SelfCheck, "_typical_error", record):
        Loop(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), backend, context=1024)
    return max(errors)


def main() -> None:
    torch.set_grad_enabled(False)
    logging.disable(logging.WARNING)  # Each planted fault would be logged with a traceback.
    for name in MODELS:
        rounding = largest_error(name, backends.AsTpu())
        fault = largest_error(name, backends.Faulty(1, backends.forgets(lambda step: step.kv_buffers)))
        print(f"{name}: {rounding:.1%} from rounding, {fault:.1%} with lost writes", flush=True)


if __name__ == "__main__":
    main()
