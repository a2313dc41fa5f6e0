"""python -m benchmarks.start_up: the wait for the first token and for compiles, and peak memory, on a CPU."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.common import SMOL, TPUCHAT, fresh_home, report, seconds_to_first_output
from tpuchat.bench.timing import TimedEngine
from tpuchat.client import process
from tpuchat.protocol.options import EngineOptions

ROUNDS = 3
LOAD = f"""
import torch, time, transformers
torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained({SMOL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({SMOL!r}, dtype="bfloat16")
"""
FIRST_TOKEN = f"""{LOAD}
messages = [{{"role": "user", "content": "Hi"}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=1)[0, -1]), flush=True)
"""
WHOLE_COMPILE = f"""{LOAD}
cache, token = transformers.StaticCache(config=model.config, max_cache_len=4096), torch.tensor([[1]])
model(input_ids=token, cache=cache)
started = time.perf_counter()
torch.compile(model, fullgraph=True)(input_ids=token, cache=cache)
print(time.perf_counter() - started)
"""
PEAK_MEMORY = f"""{LOAD}
static = dict(cache_implementation="static", max_cache_len=4096)
model.generate(torch.randint(1000, (1, 256)), min_new_tokens=64, max_new_tokens=64, **static)
print(open("/proc/self/status").read())
"""


def script(source: str) -> str:
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout


def peak_mebibytes(status: str) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


async def compile_seconds_and_peak() -> tuple[float, float]:
    async with TimedEngine.running(
        EngineOptions(model=SMOL, device="cpu", compile="always", context=4096), lambda _: None
    ) as engine:
        await engine.run(256, 64)
        status = Path(f"/proc/{process.family()[1].pid}/status").read_text()
        return engine.client.state.compiles[0].seconds, peak_mebibytes(status)


def main() -> None:
    ask = [*TPUCHAT, "ask", "Hi", "-m", SMOL, "--max-new-tokens", "1"]
    waits = [
        (seconds_to_first_output(*ask), seconds_to_first_output(sys.executable, "-c", FIRST_TOKEN)) for _ in range(5)
    ]
    report("seconds from launch to the first token, against a plain script", *zip(*waits, strict=True))
    compiles, peaks = [], []
    for _ in range(ROUNDS):
        with fresh_home():
            seconds, peak = asyncio.run(compile_seconds_and_peak())
        with fresh_home():
            compiles.append((seconds, float(script(WHOLE_COMPILE))))
        peaks.append((peak, peak_mebibytes(script(PEAK_MEMORY))))
    report("seconds to compile the decode step cold, against the whole model", *zip(*compiles, strict=True))
    report("peak MiB of the engine, against plain transformers", *zip(*peaks, strict=True))


if __name__ == "__main__":
    main()
