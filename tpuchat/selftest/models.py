"""The two random Llama models that the checks run, and what plain transformers makes of them on the CPU."""

import asyncio
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tpuchat.client.process import python_command
from tpuchat.errors import Failure
from tpuchat.protocol.records import TokenLogprobs

REFERENCE_FILE = "reference.json"
LOGPROB_TOLERANCE = 0.05
_SHARED = {"num_hidden_layers": 2, "num_key_value_heads": 8, "head_dim": 128}
CONFIGS: dict[str, dict[str, Any]] = {
    "tiny": {
        **_SHARED,
        "dtype": "float32",
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 8,
        "vocab_size": 2048,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,  # So large that every token depends on the whole prompt.
    },
    # Two layers of an 8B model. A step of the tiny one is too short to show the speed of the chip's memory.
    "wide": {
        **_SHARED,
        "dtype": "bfloat16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "vocab_size": 8192,
        "max_position_embeddings": 256,
    },
}


class GreedyReply(msgspec.Struct):
    prompt_ids: list[int]
    steps: list[dict[int, float]]  # For each token of the reply, the logprobs of the likeliest ids.

    def largest_error(self, got: list[TokenLogprobs]) -> float:
        """Return how far another device's logprobs are from these. Raise Failure if rounding cannot explain that."""
        errors = []
        for position, (token, logprobs) in enumerate(zip(got, self.steps, strict=True), 1):
            best_id = max(logprobs, key=logprobs.__getitem__)
            where = f"Token {position} after a prompt of {len(self.prompt_ids)}"
            if logprobs.get(token.id, -float("inf")) < logprobs[best_id] - LOGPROB_TOLERANCE:
                raise Failure(f"{where} is {token.id}, and the CPU's is {best_id}.")
            errors.append(abs(token.logprob - logprobs[token.id]))
            if not errors[-1] <= LOGPROB_TOLERANCE:
                raise Failure(f"{where} has logprob {token.logprob:.3f}, and the CPU's has {logprobs[token.id]:.3f}.")
            if token.id != best_id:  # A near tie went the other way, so the rest cannot be compared.
                break
        return max(errors)


class Reference(msgspec.Struct):
    replies: list[GreedyReply] = []  # Of the tiny model.
    host_bytes_per_second: float | None = None  # Measured with the wide one, for the roofline of a CPU.


def word(token_id: int) -> str:
    return f"w{token_id}"


def text_of(ids: Iterable[int]) -> str:
    return " ".join(map(word, ids))


async def build(name: str, folder: Path) -> Reference:
    """Save a model into `folder` unless it is there. That takes another process, so that an abort fails one check."""
    if not (folder / REFERENCE_FILE).exists():
        builder = await asyncio.create_subprocess_exec(
            *python_command(sys.executable, "tpuchat.selftest.build_model", name, str(folder)),
            env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            printed, _ = await builder.communicate()
        finally:
            with suppress(ProcessLookupError):
                builder.kill()
            await builder.wait()
        if builder.returncode:
            last_line = printed.decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"Building the {name} model on the CPU ended with status {builder.returncode}. {last_line}")
    return msgspec.json.decode((folder / REFERENCE_FILE).read_bytes(), type=Reference)
