"""Turning a function that reports through a callback, as generate() does, into a generator."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Closed(Exception):
    """Unwinds the function when its generator is closed."""


def iterate_callbacks(run: Callable[[Callable[[_Item], None]], _Result]) -> Generator[_Item, None, _Result]:
    """Yield each item that `run` passes to its callback, then return what it returns or raise what it raises.

    `run` gets a thread of its own, but the two threads take turns: it waits inside the callback until the next item
    is asked for.
    """
    items: SimpleQueue[_Item | None] = SimpleQueue()
    may_go_on: SimpleQueue[bool] = SimpleQueue()

    def callback(item: _Item) -> None:
        items.put(item)
        if not may_go_on.get():
            raise _Closed

    with ThreadPoolExecutor(max_workers=1) as executor:
        result = executor.submit(run, callback)
        result.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                yield item
                may_go_on.put(True)
        finally:
            may_go_on.put(False)
        return result.result()
