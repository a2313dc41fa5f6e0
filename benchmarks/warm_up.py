"""python -m benchmarks.warm_up: how long a message waits if it is sent during the warm-up, with empty caches.

It runs on the CPU, and on the TPU simulator with a model that is tiny but has Qwen3-0.6B's 28 layers.
"""

import asyncio
import os

from benchmarks.common import SMOL, fresh_home
from tests import tpu_sim
from tests.support import tiny
from tpuchat.bench.timing import TimedEngine
from tpuchat.engine import compile_cache
from tpuchat.protocol.options import EngineOptions, Sampling
from tpuchat.protocol.records import Turn

POLL_SECONDS = 0.01


async def measure(name: str, options: EngineOptions) -> None:
    """Send a message at the worst moments, which are just as the engine begins to trace a shape or to check it."""
    waits = []
    async with TimedEngine.running(options, lambda _: None) as engine:
        state = engine.client.state
        essential = len(state.compiles)
        while state.warm_up.done < state.warm_up.total:
            await asyncio.sleep(POLL_SECONDS)
            if state.is_held_by_a_compile:
                index, turns = state.warm_up.done, [Turn("user", tiny.words(3, seed=len(waits)))]
                waits.append((index, (await engine.reply(turns, Sampling(max_new_tokens=2))).timings.first_token_s))
        compiles = state.compiles[essential:]
    compile_cache.clear()  # Part of it is in /dev/shm.
    for index, compile in enumerate(compiles, start=state.warm_up.total - len(compiles)):
        worst = max(seconds for during, seconds in waits if during == index)
        print(
            f"{name}, {compile.kind} {compile.shape}: the first token after at most {worst:.2f} s, "
            f"{worst / compile.seconds:.2f} of the compile's {compile.seconds:.1f} s",
            flush=True,
        )


def main() -> None:
    with fresh_home():
        asyncio.run(measure("CPU", EngineOptions(model=SMOL, device="cpu")))
    with fresh_home() as home:
        os.environ.update(tpu_sim.Simulator(tpu_sim.build(home), home).environment)
        model = tiny.save(home / "model", "qwen3", num_hidden_layers=28)
        asyncio.run(measure("Simulator", EngineOptions(model=model, device="tpu", context=4096)))


if __name__ == "__main__":
    main()
