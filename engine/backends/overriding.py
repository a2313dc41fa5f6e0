"""Putting a function of ours in the place of one of transformers' own, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(interface: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Override an entry of one of transformers' interfaces. Deleting the override uncovers the built-in one again."""
    interface[name] = function
    try:
        yield
    finally:
        del interface[name]
