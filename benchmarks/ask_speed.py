"""python -m benchmarks.ask_speed [MODEL]: CPU decoding as a script sees it, on a quiet host and on a busy one.

The clock is outside tpuchat: it runs from the first to the last text that `tpuchat ask` writes to its stdout.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import AutoTokenizer

from benchmarks.common import SMOL, TPUCHAT, fresh_home, report
from tpuchat.bench.timing import Baseline, TimedEngine
from tpuchat.protocol.options import EngineOptions

PROMPT_TOKENS, NEW_TOKENS = 256, 200
FLAGS = ["--device=cpu", "--compile=always", "--keep", "--raw", "--temperature=0", "--drafting=off"]


def ask_command(model: str, prompt: str, tokens: int) -> list[str]:
    return [*TPUCHAT, "ask", prompt, "-m", model, *FLAGS, f"--max-new-tokens={tokens}"]


def assert_ask_writes_every_token(model: str, prompt: str) -> None:
    """A reply that ended early would make the timed ones look faster than they are."""
    command = [*ask_command(model, prompt, NEW_TOKENS), "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    assert len(json.loads(done.stdout)["token_ids"]) == NEW_TOKENS


async def tokens_per_second_through_ask(model: str, prompt: str, tokens: int) -> float:
    command = ask_command(model, prompt, tokens)
    ask = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    assert ask.stdout
    arrivals = []
    while await ask.stdout.read(65536):
        arrivals.append(time.perf_counter())
    assert await ask.wait() == 0
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


@contextmanager
def busy_host(processes: int) -> Iterator[None]:
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) for _ in range(processes)
    ]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


async def main(model: str) -> None:
    tokenizer, options = (
        AutoTokenizer.from_pretrained(model),
        EngineOptions(model=model, device="cpu", compile="always"),
    )
    async with (
        TimedEngine.running(options, lambda _: None) as engine,
        Baseline.running(engine.loaded.setup, "benchmarks.llama_cpp_baseline") as llama_cpp,
    ):
        # Find a prompt after which the model writes all the tokens, so that the count is known without --json.
        trial, _ = await engine.run(PROMPT_TOKENS, NEW_TOKENS, at_least=NEW_TOKENS, attempts=100)
        prompt = tokenizer.decode(trial.ids)
        await asyncio.to_thread(assert_ask_writes_every_token, model, prompt)
        await llama_cpp.run(trial)
        quiet, theirs = [], []
        for _ in range(15):
            quiet.append(await tokens_per_second_through_ask(model, prompt, NEW_TOKENS))
            theirs.append((await llama_cpp.run(trial)).decode_tokens_per_s)
        report("decode through ask, against llama.cpp", quiet, theirs)
        for processes in (1, os.cpu_count() or 1):
            with busy_host(processes):
                busy = [await tokens_per_second_through_ask(model, prompt, NEW_TOKENS // 4) for _ in range(3)]
            report(f"decode through ask with {processes} of the cores taken, against a quiet host", busy, quiet[-3:])


if __name__ == "__main__":
    with fresh_home():
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else SMOL))
