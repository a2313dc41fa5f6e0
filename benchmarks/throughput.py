"""python -m benchmarks.throughput [MODEL]: tokens a second on a CPU, through the real engine and socket."""

import asyncio
import inspect
import sys
import textwrap

from benchmarks.common import SMOL, fresh_home, report
from tpuchat.bench.timing import Baseline, TimedEngine
from tpuchat.protocol.options import EngineOptions, Sampling
from tpuchat.protocol.records import Turn

ROUNDS = 7
NEW_TOKENS = 64
CODE = inspect.getsource(textwrap.TextWrapper._munge_whitespace) + inspect.getsource(
    textwrap.TextWrapper._fix_sentence_endings
)
DRAFTING_TASKS = {
    "an edit of code": f"Rewrite this code with the variable `chunks` renamed to `parts`:\n\n```python\n{CODE}```",
    "a story": "Write a story about a lighthouse keeper.",
    "an explanation": "Explain how vaccines work.",
}


async def against_baselines(engine: TimedEngine) -> None:
    setup = engine.loaded.setup
    async with Baseline.running(setup) as guide, Baseline.running(setup, "benchmarks.llama_cpp_baseline") as llama:
        warm_up, _ = await engine.run(32, 8)
        for baseline in (guide, llama):
            await baseline.run(warm_up)
        for length, baselines, count in (
            (256, {"the guide": guide, "llama.cpp": llama}, ROUNDS),
            (3000, {"llama.cpp": llama}, 5),
        ):
            ours, theirs = [], {name: [] for name in baselines}
            for _ in range(count):
                trial, speed = await engine.run(length, NEW_TOKENS)
                ours.append(speed)
                for name, baseline in baselines.items():
                    theirs[name].append(await baseline.run(trial))
            for name, speeds in theirs.items():
                for stage in ("prefill", "decode"):
                    sides = ([getattr(one, f"{stage}_tokens_per_s") for one in side] for side in (ours, speeds))
                    report(f"{stage} at {length} tokens, against {name}", *sides)


async def drafting(engine: TimedEngine) -> None:
    for task, prompt in DRAFTING_TASKS.items():
        replies = {"on": [], "off": []}
        for _ in range(ROUNDS):
            for mode, kept in replies.items():
                kept.append(await engine.reply([Turn("user", prompt)], Sampling(max_new_tokens=128, drafting=mode)))
        assert replies["on"][0].token_ids == replies["off"][0].token_ids
        timings = replies["on"][0].timings
        measure = f"drafting on {task} ({timings.accepted_tokens} of {timings.drafted_tokens} accepted), against none"
        report(measure, *([reply.timings.decode_tokens_per_s for reply in side] for side in replies.values()))


async def later_turns(engine: TimedEngine) -> None:
    waits = []
    for _ in range(3):
        turns, seconds = [], []
        for _ in range(10):
            turns.append(Turn("user", "Tell me one more fact about rivers."))
            reply = await engine.reply(turns, Sampling(max_new_tokens=48))
            turns.append(Turn("assistant", reply.text))
            seconds.append(reply.timings.first_token_s)
        waits.append((seconds[9], seconds[1]))
        await engine.run(8, 4)  # So that the next round finds none of this one in the cache.
    report("seconds to the first token of turn 10, against turn 2", *zip(*waits, strict=True))


async def main(model: str) -> None:
    async with TimedEngine.running(
        EngineOptions(model=model, device="cpu", compile="always", context=4096), lambda _: None
    ) as engine:
        for measure in (against_baselines, drafting, later_turns):
            await measure(engine)


if __name__ == "__main__":
    with fresh_home():
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else SMOL))
