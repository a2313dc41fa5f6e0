"""python -m benchmarks.int8 [MODEL]: what --quantize int8 costs in accuracy, and gains in speed on a CPU."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from benchmarks.common import fresh_home, report
from tpuchat.bench.timing import Baseline, TimedEngine
from tpuchat.engine.backends import detect
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.loading import load_plan, weights
from tpuchat.protocol.options import EngineOptions

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOWS, WINDOW_TOKENS = 12, 512
ROUNDS, PROMPT_TOKENS, NEW_TOKENS = 7, 256, 64


def losses_and_top_tokens(options: EngineOptions, windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Load the model as the engine does, and read each window from its start."""
    hardware = detect.detect("cpu")
    prepared, backend = load_plan.prepare(options, hardware), backend_for(hardware)
    backend.claim()
    weights.download(prepared, lambda _: None)
    model = weights.load_model(prepared, backend, lambda _: None)
    losses, top_tokens = [], []
    for ids in windows:
        logits = model(input_ids=ids[None, :-1]).logits[0]
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none"))
        top_tokens.append(logits.argmax(-1))
    return torch.cat(losses), torch.cat(top_tokens)


def accuracy(model: str) -> None:
    """The text is Python's language reference, which comes with Python. The windows are spread evenly over it."""
    ids = AutoTokenizer.from_pretrained(model)("\n".join(topics.values()), verbose=False).input_ids
    every_window = torch.tensor(ids).unfold(0, WINDOW_TOKENS + 1, WINDOW_TOKENS)
    windows = every_window[:: len(every_window) // WINDOWS][:WINDOWS]
    (losses, tops), (int8_losses, int8_tops) = (
        losses_and_top_tokens(EngineOptions(model=model, quantize=quantize), windows) for quantize in ("off", "int8")
    )
    plain, quantized = losses.mean().exp(), int8_losses.mean().exp()
    print(f"perplexity over {len(losses):,} tokens: {quantized:.3f} against {plain:.3f}, {quantized / plain - 1:+.2%}")
    print(f"the top token agrees: {(tops == int8_tops).float().mean():.1%}", flush=True)


@asynccontextmanager
async def engine_of_its_own(options: EngineOptions) -> AsyncIterator[TimedEngine]:
    with fresh_home():
        async with TimedEngine.running(options, lambda _: None) as engine:
            yield engine


async def speed(model: str) -> None:
    common = {"model": model, "device": "cpu", "compile": "always", "context": 4096}
    async with (
        engine_of_its_own(EngineOptions(**common)) as plain,
        engine_of_its_own(EngineOptions(**common, quantize="int8")) as quantized,
        Baseline.running(quantized.loaded.setup, "benchmarks.llama_cpp_baseline") as llama,
    ):
        rounds = []
        for _ in range(1 + ROUNDS):  # The first only warms up.
            trial, ours = await quantized.run(PROMPT_TOKENS, NEW_TOKENS)
            rounds.append((ours, (await plain.run(PROMPT_TOKENS, NEW_TOKENS))[1], await llama.run(trial)))
    for stage in ("prefill", "decode"):
        ours, bfloat16, q8_0 = (
            [getattr(one, f"{stage}_tokens_per_s") for one in side] for side in zip(*rounds[1:], strict=True)
        )
        report(f"{stage} in int8, against our bfloat16", ours, bfloat16)
        report(f"{stage} in int8, against llama.cpp's Q8_0", ours, q8_0)


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else MODEL
    asyncio.run(speed(name))
    with torch.no_grad():
        accuracy(name)
