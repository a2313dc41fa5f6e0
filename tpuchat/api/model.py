"""`connect()`, and the model that it returns."""

import logging
import os
import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import replace

from tpuchat.api.loop_thread import LoopThread, interruptible
from tpuchat.client.streaming import ReplyCursor
from tpuchat.config import fields, json_schema, transcripts
from tpuchat.config.settings import Settings, Values
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol import records
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import Document
from tpuchat.protocol.records import Turn
from tpuchat.session.engine_controller import running_options
from tpuchat.session.one_off import one_off_request
from tpuchat.session.requests import check_message
from tpuchat.session.results import Reply
from tpuchat.session.scoring import Scoring
from tpuchat.session.session import Observer, Session
from tpuchat.session.windows import Windowing
from tpuchat.text import one_line

log = logging.getLogger("tpuchat")
Prompt = str | Sequence[Mapping[str, Any]]  # A user's message, or messages that each have `role` and `content`.


@dataclass(frozen=True)
class Piece:
    """What a streamed reply has gained. Only the last piece has `reply`, which is the whole of it."""

    text: str
    reasoning: str
    reply: Reply | None = None


@dataclass(frozen=True)
class Score:
    """A model's loss on a text, or on the assistant's messages in a chat."""

    tokens: int  # How many were predicted.
    loss: float  # In nats per token.
    perplexity: float
    bits_per_byte: float
    notices: list[str]


def connect(model: str | os.PathLike[str] | None = None, *, keep: bool = False, **settings: Any) -> "Model":
    """Load a model in tpuchat's engine, or share the engine that already has it, and wait until it is ready.

    Args:
        model: A Hub id, a folder or a gs:// URL. The default is the model of the running engine.
        keep: Whether an engine that this call starts stays loaded after `close`. A shared one always does.
        **settings: Any of tpuchat's settings, such as `context=8192` or `temperature=0`.

    Raises:
        BadInput: If a setting or the model's name is wrong, or if no model is named and no engine is running.
        Failure: If the model cannot be loaded, or another client is using the engine with other options.
    """
    return Model(settings if model is None else settings | {"model": model}, keep)


class Model:
    """A loaded model. Get one from `connect`, and `close` it or use it in a `with` block.

    Each call stands alone: nothing is remembered between calls, or saved to the history. Calls from several threads
    take turns. An interrupt, such as Ctrl+C, cancels the call and leaves the model ready for the next.
    """

    def __init__(self, values: Values, keep: bool) -> None:
        values, self._schema = _without_inline_schema(values)
        settings = Settings.load(values)
        settings.check_files()
        self._keep, self._log, self._thread = keep, _Log(), LoopThread()
        self._session: Session | None = None
        try:
            self._thread.run(self._attach(settings))
        except BaseException:
            self.close()
            raise

    def ask(self, prompt: Prompt, **settings: Any) -> Reply:
        """Return the reply to a message, or to a list of messages. `settings` are for this reply only.

        If the last message is the assistant's, the reply continues it. `json_schema` may be a dict or a file.
        """
        return self._thread.run(self._generate(self._request(prompt, settings)))

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[Piece, None, None]:
        """Like `ask`, but yield the reply in pieces as it is written.

        Closing or dropping the generator cancels the reply. So does `break`, unless you keep it in a variable.
        """
        return self._pieces(self._request(prompt, settings))

    def score(self, text: Prompt, *, window: int | None = None, stride: int | None = None) -> Score:
        """Measure the loss on a text, or on the assistant's tokens in a list of messages, as `tpuchat score` does.

        A text that is longer than `window` tokens is read in several windows, with `stride` new tokens in each.
        """
        turns = _turns_of(text)
        if not isinstance(text, str) and all(turn.role != "assistant" for turn in turns):
            raise BadInput("Only the assistant's messages are scored, and there is none.", "Add one, or give a string.")
        document = Document(text, "the text") if isinstance(text, str) else Document(turns, "the messages")
        windowing = Windowing(window, stride)
        windowing.check()
        score = self._thread.run(Scoring(self._require_session(), [document], windowing).of_model(against={}))
        return Score(score.tokens, score.loss, score.perplexity, score.bits_per_byte, score.notices)

    def close(self) -> None:
        """Disconnect. An engine that `connect` started frees its chips, unless it is kept or has other clients."""
        if self._thread.is_open:
            try:
                self._thread.run(self._detach())
            finally:
                self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tpuchat.Model {self._session.settings.engine.model if self._session else '(closed)'}>"

    async def _attach(self, settings: Settings) -> None:
        running = await running_options()
        if not running and "model" not in settings.chosen:
            raise BadInput("No engine is running.", 'Name a model, as in tpuchat.connect("Qwen/Qwen3-0.6B").')
        # The settings that were not given are the running engine's, so that naming its model is enough to share it.
        if running and running.model and settings.engine.model == running.model:
            settings = settings.adopting(running)
        shares_the_running_engine = "model" not in settings.chosen or settings.engine == running
        self._keep = self._keep or shares_the_running_engine
        self._session = Session(settings, self._log, keep_warm=self._keep, saves=False)
        await self._session.start()
        await self._session.client.wait_until_loaded()

    async def _detach(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close(self._keep)

    def _require_session(self) -> Session:
        if self._session is None:
            raise Failure("This model has been closed.", "Call tpuchat.connect() again.")
        return self._session

    def _request(self, prompt: Prompt, values: Values) -> m.Generate:
        for name in values:
            if fields.find(name).owner is EngineOptions or name == "keep_warm_minutes":
                raise BadInput(f"{name} cannot change from one reply to the next.", "Give it to tpuchat.connect().")
        schema = self._schema
        if "json_schema" in values:
            values, schema = _without_inline_schema(values)
        request = one_off_request(self._require_session().settings.changed(values), _turns_of(prompt))
        return replace(request, schema_json=schema) if schema else request

    async def _generate(self, request: m.Generate, on_update: Callable[[records.Reply], None] | None = None) -> Reply:
        reply = await self._require_session().client.generate(request, on_update)
        return Reply.of(reply, self._log.notices, has_logprobs=request.logprobs is not None)

    def _pieces(self, request: m.Generate) -> Generator[Piece, None, None]:
        pieces, cursor = queue.SimpleQueue[Piece | None](), ReplyCursor()

        def on_update(so_far: records.Reply) -> None:
            delta = cursor.advance(so_far)
            if delta.text or delta.reasoning:
                pieces.put(Piece(delta.text, delta.reasoning))

        def next_piece() -> Piece | None:
            with interruptible():
                return pieces.get()

        self._require_session()
        future = self._thread.start(self._generate(request, on_update))
        future.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from iter(next_piece, None)
            yield Piece("", "", future.result())
        finally:
            future.cancel()


class _Log(Observer):
    """Logs what the engine is doing, and keeps its notices for the replies."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self._activity = ""

    def engine_changed(self, event: m.StateEvent | None) -> None:
        if isinstance(event, m.Compiling):
            log.info("Compiling %s %s", event.kind, event.shape)
        elif isinstance(event, m.Progress) and event.activity not in ("", self._activity):
            self._activity = event.activity
            log.info("%s", event.activity)

    def notice(self, text: str) -> None:
        self._keep(text, logging.WARNING)

    def routine_notice(self, text: str) -> None:
        self._keep(text, logging.INFO)

    def _keep(self, text: str, level: int) -> None:
        if text not in self.notices:
            self.notices.append(text)
            log.log(level, "%s", text)


def _without_inline_schema(values: Values) -> tuple[Values, str | None]:
    """Return the values with any path as a string. A `json_schema` that is a dict comes back apart, as JSON."""
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
    if isinstance(schema := values.get("json_schema"), dict):
        return values | {"json_schema": "off"}, json_schema.as_text(schema, "json_schema")
    if not isinstance(schema, str | None):
        fix = "Give a dict, such as what a pydantic class's model_json_schema() returns, or the name of a file."
        raise BadInput(f"json_schema cannot be {one_line(repr(schema), 60)}.", fix)
    return values, None


def _turns_of(prompt: Prompt) -> list[Turn]:
    if isinstance(prompt, str):
        check_message(prompt)
        turns = [Turn("user", prompt)] if prompt.strip() else []
    elif isinstance(prompt, Sequence):
        turns = transcripts.turns_of(transcripts.Record(list(prompt), "the list"))
    else:
        raise BadInput(f"A prompt cannot be a {type(prompt).__name__}.", "Give a string, or a list of messages.")
    if all(turn.role == "system" for turn in turns):
        raise BadInput("The prompt is empty.", "Give some text, or a message of the user's.")
    return turns
