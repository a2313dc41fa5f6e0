"""How busy each chip has been, from tpu-info if it is installed. Its call has no timeout, so a thread makes it."""

import importlib.util
import logging
import threading
import time
from collections.abc import Callable
from functools import cache

import psutil
from msgspec.structs import replace

from tpuchat import chips
from tpuchat.protocol.records import RankReading

log = logging.getLogger(__name__)
_POLL_SECONDS = 2.0
_STALE_SECONDS = 6.0


def ask_tpu_info(generation: str, port: int = 8431) -> dict[int, float]:
    """The share of recent time that a chip was busy, by the pid of the process that has it.

    Each process has its own libtpu and one chip, and only the first to start gets the metrics port. That may be another
    rank or another engine.
    """
    from tpu_info import device, metrics

    kind = next(
        kind for kind in device.TpuChip if kind.value.name in (generation, f"{generation}x", f"{generation[1:]}x")
    )
    usage, *_ = metrics.get_chip_usage(kind, addr=f"localhost:{port}")
    return dict.fromkeys(_pids_listening_on(port), usage.duty_cycle_pct / 100)


@cache
def _pids_listening_on(port: int) -> list[int]:
    """This reads every process's open files, so it is done once. A rank that has the port keeps it until it exits."""
    listening = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
    return [one.pid for one in listening if one.pid and one.laddr and one.laddr.port == port]


def for_this_host() -> "DutyCycles":
    present = chips.on_the_bus()
    if present and importlib.util.find_spec("tpu_info"):
        return DutyCycles(lambda: ask_tpu_info(present[0].generation.name))
    return DutyCycles(None)


class DutyCycles:
    def __init__(self, ask: Callable[[], dict[int, float]] | None) -> None:
        self._latest: tuple[float, dict[int, float]] = (0.0, {})
        if ask:
            threading.Thread(target=self._poll, args=[ask], daemon=True).start()

    def add_to(self, readings: list[RankReading]) -> list[RankReading]:
        """Fill in the duty cycle of those ranks on rank 0's host that have one."""
        answered_at, shares = self._latest
        if time.monotonic() - answered_at > _STALE_SECONDS:
            return readings
        return [
            replace(one, duty_cycle=shares.get(one.pid)) if one.host == readings[0].host else one for one in readings
        ]

    def _poll(self, ask: Callable[[], dict[int, float]]) -> None:
        while True:
            try:
                shares = ask()
                self._latest = (time.monotonic(), shares)
            except Exception as error:  # The server comes up only once the runtime has.
                log.debug("tpu-info gave no reading: %s", error)
            time.sleep(_POLL_SECONDS)
