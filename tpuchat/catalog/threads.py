"""Runs blocking requests side by side, so that the caller can give up on them at once."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.3


def map_in_threads(
    work: Callable[[_Item], _Result],
    items: Iterable[_Item],
    at_once: int = 8,
    while_waiting: Callable[[], None] = lambda: None,
    stop: threading.Event | None = None,
) -> list[_Result]:
    """Return the result of `work` for each item, in order.

    Ctrl+C, or an exception from `work` or `while_waiting`, sets `stop` and is raised as soon as the threads have had a
    moment to clean up. A ThreadPoolExecutor would wait for a stalled request, both here and when the process exits.
    """
    waiting, stop = deque(enumerate(items)), stop or threading.Event()
    count = len(waiting)
    results: dict[int, _Result] = {}
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        while not stop.is_set():
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                outcomes.put(error)
                return
            outcomes.put(None)

    threads: list[threading.Thread] = []
    try:
        for _ in range(min(at_once, count)):
            thread = threading.Thread(target=run, daemon=True)
            thread.start()
            threads.append(thread)
        while len(results) < count:
            with suppress(queue.Empty):
                if error := outcomes.get(timeout=_POLL_SECONDS):
                    raise error
            while_waiting()
    finally:
        stop.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
    return [results[index] for index in range(count)]
