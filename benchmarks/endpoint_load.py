"""python -m benchmarks.endpoint_load [MODEL]: 32 clients make 1,000 requests, and one in five hangs up.

Every reply must be the one that its prompt got when it was sent alone. Memory is printed as the requests go.
"""

import asyncio
import random
import sys
from collections import Counter
from contextlib import suppress

import psutil
from openai import AsyncOpenAI

from benchmarks.common import SMOL, fresh_home
from benchmarks.serving import serving
from tpuchat.client import process

CLIENTS, REQUESTS, PROMPTS, TOKENS = 32, 1000, 64, 8
WAYS = ("whole", "streamed") * 4 + ("hung up while waiting", "hung up while streaming")


async def reply_to(client: AsyncOpenAI, number: int, way: str) -> str:
    """Each prompt has a seed of its own, so that no two replies are alike."""
    messages = [{"role": "user", "content": f"Say something about the number {number}."}]
    request = {"model": "default", "messages": messages, "temperature": 1.5, "seed": number, "max_tokens": TOKENS}
    if way == "whole":
        return (await client.chat.completions.create(**request)).choices[0].message.content
    if way == "hung up while waiting":
        with suppress(TimeoutError):
            await asyncio.wait_for(client.chat.completions.create(**request), 0.05)
        return ""
    text, hangs_up = "", way == "hung up while streaming"
    if hangs_up:
        request["max_tokens"] = 2000  # If the hangup did not cancel it, the run would take hours.
    async with await client.chat.completions.create(**request, stream=True) as stream:
        async for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            if hangs_up and text:
                break
    return text


def print_memory(done: int, server_pid: int) -> None:
    front, rank = process.family()[:2]
    named = {"server": psutil.Process(server_pid), "front": front, "rank": rank}
    sizes = ", ".join(f"{name} {one.memory_info().rss / 2**20:.1f}" for name, one in named.items())
    print(f"MiB after {done} requests: {sizes}. Open files of the server: {named['server'].num_fds()}", flush=True)


async def run(url: str, server_pid: int) -> None:
    async with AsyncOpenAI(base_url=url, max_retries=0) as client:
        expected = [await reply_to(client, number, "whole") for number in range(PROMPTS)]
    print(f"{len(set(expected))} of the {PROMPTS} replies are unlike any other")
    chance, done = random.Random(0), Counter[str]()
    plan = iter([(chance.randrange(PROMPTS), chance.choice(WAYS)) for _ in range(REQUESTS)])

    async def one_client() -> None:
        async with AsyncOpenAI(base_url=url, max_retries=0) as client:
            for number, way in plan:
                text = await reply_to(client, number, way)
                assert expected[number].startswith(text) if "hung up" in way else text == expected[number]
                done[way] += 1
                if done.total() % 100 == 0:
                    print_memory(done.total(), server_pid)

    await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    print(f"No error and no wrong reply: {dict(done)}")


if __name__ == "__main__":
    with fresh_home(), serving(sys.argv[1] if sys.argv[1:] else SMOL, "--compile=always") as (url, pid):
        asyncio.run(run(url, pid))
