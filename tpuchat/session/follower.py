"""Runs a costly query, such as the logit lens, for wherever the user's cursor comes to rest."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from tpuchat import logs
from tpuchat.protocol.records import Problem

_REST_SECONDS = 0.15  # The cursor must rest on a token for this long, so that a held key asks for nothing.
_Place = TypeVar("_Place", bound=Hashable)
_Answer = TypeVar("_Answer")


class Follower(Generic[_Place, _Answer]):
    """Asks about the place where a cursor is, and remembers the answers: all of them, or the `most_kept` latest.

    A query is a forward pass that waits its turn with replies, and the engine cannot take one back. So only one is
    out at a time, and the next is for wherever the cursor is by then.
    """

    def __init__(
        self,
        ask: Callable[[_Place], Awaitable[_Answer]],
        on_answer: Callable[[], None],
        rest_seconds: float = _REST_SECONDS,
        most_kept: int | None = None,
    ) -> None:
        self._ask, self._on_answer, self._rest_seconds, self._most_kept = ask, on_answer, rest_seconds, most_kept
        self._place: _Place | None = None
        self._answers: dict[_Place, _Answer] = {}
        self._problem: Problem | None = None
        self._moved = asyncio.Event()

    @property
    def answer(self) -> _Answer | Problem | None:
        """The answer for the place that is being followed, or why there is none. None until either is known."""
        return None if self._place is None else self._answers.get(self._place, self._problem)

    def follow(self, place: _Place | None) -> None:
        """Follow this place, or none. One whose query failed is asked about again."""
        self._place, self._problem = place, None
        self._moved.set()

    async def run(self) -> None:
        """Ask for the answers that are needed, until cancelled."""
        while True:
            await self._moved.wait()
            self._moved.clear()
            await asyncio.sleep(self._rest_seconds)
            if self._moved.is_set() or (place := self._place) is None or place in self._answers:
                continue
            try:
                self._answers[place] = await self._ask(place)
            except Exception as error:
                if place == self._place:
                    self._problem = logs.client_problem(error)
            if self._most_kept and len(self._answers) > self._most_kept:
                del self._answers[next(kept for kept in self._answers if kept != self._place)]
            self._on_answer()
