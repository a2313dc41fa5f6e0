"""The life of one completion request: wait for the engine, have it generate each choice, and send the response."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tpuchat.errors import Failure
from tpuchat.protocol.records import Reply
from tpuchat.serve import errors
from tpuchat.serve.completion import Completion, Json, notices_of
from tpuchat.serve.traffic import RequestRecord

Update = tuple[int, Reply]  # The index of a choice, and its reply so far.
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
_END_OF_STREAM = b"data: [DONE]\n\n"


class Exchange:
    """Runs one completion request and sends its response.

    Generating is a task of its own, so a client that reads slowly never holds up the requests behind it.
    """

    def __init__(self, completion: Completion, engine_lock: asyncio.Lock, record: RequestRecord) -> None:
        self._completion, self._engine_lock, self._record = completion, engine_lock, record
        self._unsent: dict[int, Reply] = {}  # The latest state of each choice that has grown since it was last sent.
        self._changed = asyncio.Event()
        self._finished: list[Reply] = []
        self._counted_tokens: dict[int, int] = {}

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the response. An error that comes before its first byte is raised, so that it gets its own status."""
        async with aclosing(self._updates()) as updates:
            if self._completion.streams:
                events = self._events(await anext(updates), updates)
                self._record.is_streaming = True
                await StreamingResponse(events, headers=_STREAM_HEADERS).stream_response(send)
            else:
                async for _ in updates:
                    pass
                await json_response(self._completion.response(self._finished))(scope, receive, send)

    async def _events(self, first: Update, later: AsyncGenerator[Update, None]) -> AsyncGenerator[bytes, None]:
        completion = self._completion

        def events_of(update: Update) -> bytes:
            return b"".join(_event(completion.chunk([choice])) for choice in completion.choice_chunks(*update))

        try:
            yield events_of(first)
            async for update in later:
                if events := events_of(update):
                    yield events
            if completion.wants_usage:
                yield _event(completion.chunk([]) | {"usage": completion.usage(self._finished)})
        except Exception as error:  # The status has been sent, so the error goes into the stream.
            refusal = errors.from_exception(error, completion.PROMPT_FIELD)
            self._record.set_error(refusal)
            yield _event(refusal.body)
        yield _END_OF_STREAM

    async def _updates(self) -> AsyncGenerator[Update, None]:
        """Yield each choice as it grows, in order. Closing this cancels the reply under way."""
        generating = asyncio.create_task(self._generate())
        generating.add_done_callback(lambda _: self._changed.set())
        try:
            while self._unsent or not generating.done():
                if not self._unsent:
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                index = next(iter(self._unsent))
                reply = self._unsent.pop(index)
                self._completion.check(reply)
                self._update_record(index, reply)
                if reply.finish_reason:
                    self._finished.append(reply)
                yield index, reply
            generating.result()
            if len(self._finished) < self._completion.choice_count:
                raise Failure("The engine stopped before it had answered.", "Send the request again.")
            self._record.state, self._record.remark = "done", " ".join(notices_of(self._finished))
        finally:
            generating.cancel()

    async def _generate(self) -> None:
        await self._completion.prepare()
        async with self._engine_lock:
            self._record.state = "running"
            for index in range(self._completion.choice_count):
                self._completion.model.require_still_loaded()
                await self._completion.generate(index, partial(self._on_update, index))

    def _on_update(self, index: int, reply: Reply) -> None:
        self._unsent[index] = reply
        self._changed.set()

    def _update_record(self, index: int, reply: Reply) -> None:
        record = self._record
        if index not in self._counted_tokens and index % self._completion.n == 0:
            record.prompt_tokens += len(reply.prompt_token_ids)
        record.completion_tokens += len(reply.token_ids) - self._counted_tokens.get(index, 0)
        self._counted_tokens[index] = len(reply.token_ids)
        record.tokens_per_s = reply.timings.decode_tokens_per_s


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
