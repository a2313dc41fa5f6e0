"""The engine's first process, which is its front."""

import asyncio
import os
import signal

import uvloop

from tpuchat import logs, paths
from tpuchat.engine.server.front import Front
from tpuchat.protocol.records import Problem


async def main() -> None:
    front = Front()
    for number in (signal.SIGTERM, signal.SIGINT):
        why = Problem(f"The engine was stopped by {number.name}.")
        asyncio.get_running_loop().add_signal_handler(number, front.exit, why)
    await front.run()
    os._exit(0)  # A thread may be stuck on a network disk, and a normal exit would wait for it.


if __name__ == "__main__":
    logs.start_logging("front", paths.log_file())
    uvloop.run(main())  # It passes a token on with half the CPU time of asyncio's own loop.
