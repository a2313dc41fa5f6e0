"""python -m benchmarks.front [OTHER_CHECKOUT]: what the front process adds to each token, and to the first one.

A token's delay is measured with no model: this script plays both rank 0 and the client of a real front. The wait for
the first token is compared with that of another checkout, such as one from before the engine had a front.
"""

import asyncio
import os
import socket
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks.common import SMOL, fresh_home, report, seconds_to_first_output
from tests.support import scripted
from tests.support.scripted import Peer
from tpuchat import paths
from tpuchat.client import process
from tpuchat.protocol import messages as m
from tpuchat.protocol import wire
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Turn
from tpuchat.store.history import Chat, History, Message

TOKENS = 2000
TOKEN_SECONDS = 0.002  # A fast chip's pace, at which the front still goes to sleep between tokens.
ROUNDS, LAUNCHES = 5, 15


async def connect(socket_name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    await scripted.until((paths.run_folder() / socket_name).exists)
    with paths.socket_address(socket_name) as address:
        return await asyncio.open_unix_connection(address)


async def play_both_ends(home: Path) -> tuple[Peer, Peer]:
    """Connect to the front as a client, and then as its rank 0, whose real process only sleeps."""
    (python := home / "python").write_text("#!/bin/sh\nexec sleep 600\n")
    python.chmod(0o700)
    options = EngineOptions(model=scripted.SETUP.model)
    client = Peer(*await connect(paths.socket_file().name), wire.EVENTS)
    client.send(m.Hello(wire.VERSION, 0), m.Attach("attach", m.Launch(options, str(python), dict(os.environb)), 0))
    rank = Peer(*await connect(paths.RANKS_SOCKET), wire.COMMANDS)
    rank.send(m.Planned(scripted.SETUP.model, "cpu", {}), scripted.ready(options))
    await client.expect(m.Ready)
    return client, rank


async def start_reply(client: Peer, rank: Peer) -> str:
    """Ask for a reply that the front saves as it grows, and return its id."""
    prompt = Message("user", "Hi", None)
    History().save(Chat(), [prompt, reply := Message("assistant", "", prompt.id)])
    client.send(m.Generate(reply.id, [Turn("user", "Hi")], time.time(), history=bytes(paths.history_file())))
    await rank.expect(m.Generate)
    return reply.id


async def mean_delay_ms(sender: Peer, receiver: Peer, reply_id: str) -> float:
    start, *tokens, end = scripted.records(reply_id, [" word"] * TOKENS)
    sender.send(start)
    delays = []
    for token in tokens:
        await asyncio.sleep(TOKEN_SECONDS)
        sent = time.perf_counter()
        sender.send(token)
        await receiver.expect(m.Token)
        delays.append(time.perf_counter() - sent)
    sender.send(end)
    return 1000 * statistics.mean(delays)


async def time_the_hop(home: Path) -> None:
    ends = [Peer(*await asyncio.open_unix_connection(sock=end), wire.EVENTS) for end in socket.socketpair()]
    started = process.spawn()
    assert started
    front, added_ms, cpu_ms = psutil.Process(started.pid), [], []
    try:
        client, rank = await play_both_ends(home)
        for _ in range(ROUNDS):
            cpu_before = sum(front.cpu_times()[:2])
            through_the_front = await mean_delay_ms(rank, client, await start_reply(client, rank))
            cpu_ms.append(1000 * (sum(front.cpu_times()[:2]) - cpu_before) / TOKENS)
            added_ms.append(through_the_front - await mean_delay_ms(*ends, "direct"))
    finally:
        await process.stop()
    for measure, rounds in (("added to a token's way", added_ms), ("of the front's CPU for a token", cpu_ms)):
        print(f"ms {measure}: {statistics.median(rounds):.3f} ({min(rounds):.3f} to {max(rounds):.3f})", flush=True)


def time_the_first_token(other_checkout: Path) -> None:
    ask = [sys.executable, "-P", "-m", "tpuchat", "ask", "Hi", "-m", SMOL, "--max-new-tokens", "1"]
    theirs = ["env", f"PYTHONPATH={other_checkout.resolve()}", *ask]
    waits = [(seconds_to_first_output(*ask), seconds_to_first_output(*theirs)) for _ in range(1 + LAUNCHES)]
    report(f"seconds from launch to the first token, against {other_checkout}", *zip(*waits[1:], strict=True))


if __name__ == "__main__":
    with fresh_home() as folder:
        asyncio.run(time_the_hop(folder))
    for checkout in sys.argv[1:]:
        time_the_first_token(Path(checkout))
