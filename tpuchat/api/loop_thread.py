"""An event loop in a thread of its own, so that blocking calls work even where a loop is running, as in Jupyter."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tpuchat", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return not self._loop.is_closed()

    def start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        """Start `work` in the loop. Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Run `work` in the loop, and wait for its result. An interrupt while waiting cancels it."""
        future = self.start(work)
        try:
            with interruptible():
                return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@contextmanager
def interruptible() -> Iterator[None]:
    """Make Ctrl+C raise KeyboardInterrupt while the main thread blocks inside a running event loop.

    `asyncio.run` and Jupyter leave the signal to their loop, which cannot run until the blocking call has returned.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and threading.current_thread() is threading.main_thread() and _is_in_a_loop()):
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _is_in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
