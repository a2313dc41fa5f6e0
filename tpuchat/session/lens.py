"""Runs the logit lens for whichever token of a reply the user is looking at."""

import asyncio
from collections.abc import Awaitable, Callable

from tpuchat import logs
from tpuchat.protocol.queries import LayerGuess, Lens
from tpuchat.protocol.records import Problem
from tpuchat.session.session import Session
from tpuchat.store.history import Message

_REST_SECONDS = 0.15  # The cursor must rest on a token for this long, so that a held key asks for nothing.


async def layers_at(session: Session, message: Message, index: int) -> list[LayerGuess]:
    """Return what each layer predicts in place of the reply's token at `index`."""
    reply = session.tree.reply_from_current_model(message, same_adapter=True)
    # Every token's query is padded to the length of the last one's, so that moving the cursor never compiles.
    longest = len(reply.prompt_token_ids) + len(reply.token_ids) - 1
    query = Lens(reply.prompt_token_ids + reply.token_ids[:index], reply.token_ids[index], pad_to=longest)
    return await session.client.ask(query, list[LayerGuess])


class LensFollower:
    """Keeps the lens up with a cursor, and remembers each token's answer.

    A query is a forward pass that waits its turn with replies, and the engine cannot take one back. So only one is
    out at a time, and the next is for wherever the cursor is by then.
    """

    def __init__(
        self,
        ask: Callable[[int], Awaitable[list[LayerGuess]]],
        on_answer: Callable[[], None],
        rest_seconds: float = _REST_SECONDS,
    ) -> None:
        self._ask, self._on_answer, self._rest_seconds = ask, on_answer, rest_seconds
        self._index: int | None = None
        self._answers: dict[int, list[LayerGuess]] = {}
        self._problem: Problem | None = None
        self._moved = asyncio.Event()

    @property
    def answer(self) -> list[LayerGuess] | Problem | None:
        """The layers of the token that is being followed, or why there are none. None until either is known."""
        return None if self._index is None else self._answers.get(self._index, self._problem)

    def follow(self, index: int | None) -> None:
        """Follow the token at `index`, or none. A token whose query failed is asked for again."""
        self._index, self._problem = index, None
        self._moved.set()

    async def run(self) -> None:
        """Ask for the layers that are needed, until cancelled."""
        while True:
            await self._moved.wait()
            self._moved.clear()
            await asyncio.sleep(self._rest_seconds)
            if self._moved.is_set() or (index := self._index) is None or index in self._answers:
                continue
            try:
                self._answers[index] = await self._ask(index)
            except Exception as error:
                if index == self._index:
                    self._problem = logs.client_problem(error)
            self._on_answer()
