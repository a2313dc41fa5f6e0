"""How busy each chip has been, from tpu-info if it is installed. Its call has no timeout, so a thread makes it."""

import importlib.util
import logging
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from tpuchat import chips
from tpuchat.protocol.records import RankReading

log = logging.getLogger(__name__)
_POLL_SECONDS = 2.0
_STALE_SECONDS = 6.0


def ask_tpu_info(generation: str, address: str = "localhost:8431") -> list[float]:
    """The share of recent time that each chip of this host was busy, from libtpu's metrics server."""
    from tpu_info import device, metrics

    kind = next(
        kind for kind in device.TpuChip if kind.value.name in (generation, f"{generation}x", f"{generation[1:]}x")
    )
    return [usage.duty_cycle_pct / 100 for usage in metrics.get_chip_usage(kind, addr=address)]


def for_this_host() -> "DutyCycles":
    present = chips.on_the_bus()
    if present and importlib.util.find_spec("tpu_info"):
        return DutyCycles(lambda: ask_tpu_info(present[0].generation.name))
    return DutyCycles(None)


class DutyCycles:
    def __init__(self, ask: Callable[[], list[float]] | None) -> None:
        self._latest: tuple[float, list[float]] = (0.0, [])
        if ask:
            threading.Thread(target=self._poll, args=[ask], daemon=True).start()

    def add_to(self, readings: list[RankReading]) -> list[RankReading]:
        """Fill in the duty cycle of the ranks on rank 0's host, which are in the order of its chips."""
        answered_at, shares = self._latest
        if time.monotonic() - answered_at > _STALE_SECONDS:
            return readings
        return [
            replace(one, duty_cycle=shares[one.rank])
            if one.rank < len(shares) and one.host == readings[0].host
            else one
            for one in readings
        ]

    def _poll(self, ask: Callable[[], list[float]]) -> None:
        while True:
            try:
                shares = ask()
                self._latest = (time.monotonic(), shares)
            except Exception as error:  # The server comes up only once the runtime has.
                log.debug("tpu-info gave no reading: %s", error)
            time.sleep(_POLL_SECONDS)
