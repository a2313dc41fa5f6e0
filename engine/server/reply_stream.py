"""A reply as the front holds it: saved as it grows, and replayed to any client that leaves and comes back."""

import asyncio
import os
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from tpuchat.engine.failures import describe
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.protocol.messages import Generate, Refused, Snapshot, Token
from tpuchat.protocol.records import Problem, Reply
from tpuchat.store.history import History

_SAVE_SECONDS = 0.5
_MAX_SAVE_TIME_FRACTION = 1 / 500  # Saving may take this much of the time, so a long reply is saved less often.


class ReplyStream:
    """One accepted request. From here on the front alone writes its reply to the history."""

    def __init__(self, request: Generate, earlier: dict[int, "ReplyStream"]) -> None:
        """`earlier` holds the replies that are turns of this prompt, by their index in `request.turns`."""
        self.id = request.id
        self.reply = Reply()
        self.cancelled = False
        self.followers: set[ClientConnection] = set()
        self.goes_to_history = request.history is not None
        self.is_background = request.background
        self._request, self._earlier = request, earlier
        self._missed_tokens: set[ClientConnection] = set()
        self._ended, self._saved = asyncio.Event(), asyncio.Event()
        self._refusal: Problem | None = None
        self._saved_tokens = 0
        self._last_save_cpu_s = 0.0

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    @property
    def is_saved(self) -> bool:
        """Whether the reply has ended and has been saved."""
        return self._saved.is_set()

    @property
    def has_started(self) -> bool:
        return self.reply.setup is not None

    def request_for_ranks(self) -> Generate:
        """The request, with the final text of the replies that were unfinished when it was sent."""
        turns = list(self._request.turns)
        for index, stream in self._earlier.items():
            turns[index] = replace(turns[index], content=stream.reply.text, reasoning=stream.reply.reasoning)
        non_empty = [turn for turn in turns if turn.reasoning or not turn.is_empty_reply]
        return replace(self._request, turns=non_empty, unfinished_turns={})

    def follow(self, client: ClientConnection) -> None:
        self.followers.add(client)
        client.send(self._last_event() if self.is_saved else self._snapshot_so_far())

    def unfollow(self, client: ClientConnection) -> None:
        self.followers.discard(client)
        self._missed_tokens.discard(client)

    def apply(self, record: Snapshot | Token | Refused) -> None:
        """Take in a record from rank 0."""
        if self.ended:
            return
        if isinstance(record, Token):
            record.add_to(self.reply)
            self._forward(record)
        elif isinstance(record, Refused):
            self.end(record.problem)
        else:
            self.reply = record.reply
            if self.reply.finish_reason:
                self._ended.set()
            else:
                self._forward(record)

    def end(self, problem: Problem | None = None) -> None:
        """End the reply where it is. With a `problem`, and unless it was cancelled, its clients get a refusal."""
        if not self.ended:
            self.reply.finish_reason = "cancelled"
            if problem and not self.cancelled:
                self._refusal = problem
                self.reply.notices.append(problem.cause)
            self._ended.set()

    async def save_until_ended(self) -> None:
        """Save the reply as it grows. Clients hear of its end only once that is in the history."""
        while not self.ended:
            interval = max(_SAVE_SECONDS, self._last_save_cpu_s / _MAX_SAVE_TIME_FRACTION)
            try:
                await asyncio.wait_for(self._ended.wait(), interval)
            except TimeoutError:
                if len(self.reply.token_ids) > self._saved_tokens:
                    await self._save()
        if problem := await self._save():
            self.reply.notices.append(f"This reply was not saved. {problem.cause} {problem.fix}")
        self._saved.set()
        self._earlier = {}  # Otherwise a long run of queued replies would keep each other in memory.
        for client in self.followers:
            client.send(self._last_event())

    async def wait_until_saved(self) -> None:
        await self._saved.wait()

    def _last_event(self) -> Snapshot | Refused:
        return Refused(self.id, self._refusal) if self._refusal else Snapshot(self.id, self.reply)

    def _forward(self, record: Snapshot | Token) -> None:
        """Forward a record. A client that is behind is skipped, and gets one snapshot once it has caught up."""
        for client in self.followers:
            if client.is_behind:
                self._missed_tokens.add(client)
            elif client in self._missed_tokens:
                self._missed_tokens.remove(client)
                client.send(self._snapshot_so_far())
            else:
                client.send(record)

    def _snapshot_so_far(self) -> Snapshot:
        return Snapshot(self.id, replace(self.reply, finish_reason=None))

    async def _save(self) -> Problem | None:
        """Write the reply from another thread, since another program may hold the database's lock for seconds."""
        if self._request.history is None:
            return None
        path, reply = Path(os.fsdecode(self._request.history)), self.reply
        snapshot = replace(
            reply, token_ids=reply.token_ids[:], token_seconds=reply.token_seconds[:], logprobs=reply.logprobs[:]
        )

        def write() -> None:
            started = time.thread_time()
            with closing(History(path)) as history:
                history.save_reply(self.id, snapshot)
            self._last_save_cpu_s = time.thread_time() - started

        try:
            await asyncio.to_thread(write)
        except Exception as error:
            return describe(error, "Saving a reply")
        self._saved_tokens = len(snapshot.token_ids)
        return None
