"""Keeping the ranks together during a reply, without making any of them wait between steps.

Every rank samples the same token from the same logits and seed, and applies the same stop rules, so no token is sent.
What is left to share is a cancel, which only rank 0 hears of, and proof that the ranks really do agree. Both go out
after each step and are read a few steps later, when they have long since arrived.
"""

from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Self

from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.errors import Failure

_LAG = 2  # How many steps later a message is read.
_HASHED_TOKENS = 16  # More than any one step adds.


class RanksDiverged(RuntimeError):
    """The ranks fed different tokens to their shards, so the group's cache and output cannot be trusted."""


class Lockstep:
    """A context manager for one reply. Leaving it reads the messages that are still on their way."""

    def __init__(self, group: ControlGroup, wants_cancel: Callable[[], bool]) -> None:
        self._group, self._wants_cancel = group, wants_cancel
        self._unread: deque[Callable[[], list[list[int]]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, Failure):  # Such as NaN logits. Every rank should have met it, and this shows if so.
            self.exchange([], wait=True)
        elif error is None:  # After any other error the engine ends, and the others' messages may never come.
            self._read_until(unread=0)

    def exchange(self, ids: list[int], wait: bool = False) -> bool:
        """Call this after each step. It returns True, at the same step on every rank, once the reply is cancelled.

        With `wait`, it reads this step's own messages, and so waits for every rank.
        """
        self._group.steps += 1
        if self._group.size == 1:
            return self._wants_cancel()
        checksum = hash(tuple(ids[-_HASHED_TOKENS:]))
        self._unread.append(self._group.start_gather([len(ids), checksum, self._wants_cancel()]))
        return self._read_until(unread=0 if wait else _LAG)

    def _read_until(self, unread: int) -> bool:
        cancelled = False
        while len(self._unread) > unread:
            cancelled |= self._read_oldest()
        return cancelled

    def _read_oldest(self) -> bool:
        messages = self._unread.popleft()()
        length, checksum, cancelled = messages[0]
        for rank, (its_length, its_checksum, _) in enumerate(messages):
            if (its_length, its_checksum) != (length, checksum):
                position = max(length, its_length) - 1
                raise RanksDiverged(f"ranks 0 and {rank} sampled different tokens at position {position}")
        return bool(cancelled)
