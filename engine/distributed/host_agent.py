"""One stint of `tpuchat worker`: wait for rank 0's host, take its orders, and run this host's ranks."""

import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import msgspec

from tpuchat.client.process import leave_last_words
from tpuchat.engine import environment
from tpuchat.engine.failures import describe
from tpuchat.errors import Failure
from tpuchat.protocol import wire
from tpuchat.protocol.options import EngineOptions

NOBODY_CAME = 3  # The exit status when no chat opened the meeting point in time.
_POLL_SECONDS = 0.3


class Stint(msgspec.Struct, frozen=True):
    leader: str
    port: int
    index: int
    wait_s: float
    trust_remote_code: bool


def _is_open(stint: Stint) -> bool:
    try:
        socket.create_connection((stint.leader, stint.port), timeout=5).close()
    except OSError:
        return False
    return True


def _serve(stint: Stint) -> None:
    deadline = time.monotonic() + stint.wait_s
    while not _is_open(stint):
        if time.monotonic() > deadline:
            os._exit(NOBODY_CAME)
        time.sleep(_POLL_SECONDS)
    environment.prepare(EngineOptions())
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from tpuchat.engine.distributed import launcher
    from tpuchat.engine.loading import load_plan, weights

    store: Any = TCPStore(stint.leader, stint.port, timeout=timedelta(seconds=20))
    if (theirs := store.get(launcher.VERSION_KEY).decode()) != wire.VERSION:
        raise Failure(f"{stint.leader} runs tpuchat {theirs}, and this is {wire.VERSION}.", "Install the same on all.")
    store.set(launcher.joined_key(stint.index), socket.gethostname())
    while not store.check([launcher.ORDERS_KEY]):
        time.sleep(_POLL_SECONDS)
    orders = msgspec.json.decode(store.get(launcher.ORDERS_KEY), type=launcher.Orders)
    if (orders.options.trust_remote_code or orders.options.kernels) and not stint.trust_remote_code:
        fix = "If you trust it, start this worker with --trust-remote-code."
        raise Failure(f"{stint.leader} asks to run code from the Hub with {orders.options.model}.", fix)
    weights.prepare_host(load_plan.prepare(orders.pinned, orders.hardware), lambda _: None)
    leave_last_words(launcher.run_agent(orders, stint.index))


def main() -> None:
    environment.start_logging()
    try:
        _serve(msgspec.json.decode(sys.argv.pop(), type=Stint))
    except Exception as error:
        leave_last_words(describe(error, "The worker"))
        os._exit(1 if isinstance(error, Failure) else 0)
    os._exit(0)


if __name__ == "__main__":
    main()
