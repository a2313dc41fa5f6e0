"""What chat completions and text completions have in common: their choices, their usage and their envelope."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from tpuchat.client.streaming import ReplyCursor
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.records import Reply
from tpuchat.serve.errors import ApiError, unsupported
from tpuchat.serve.fields import CommonFields, with_seed_for_choice
from tpuchat.serve.served_model import ServedModel

Json = dict[str, Any]
OnUpdate = Callable[[Reply], None]


class Completion(ABC):
    """One request. It has `n` choices for each of its prompts, which the engine generates one after the other."""

    FIELDS: ClassVar[type[CommonFields]]
    PROMPT_FIELD: ClassVar[str]
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, fields: CommonFields, model: ServedModel) -> None:
        model.require_named(fields.model)
        if (highest := max(fields.logit_bias, default=0)) >= model.loaded.vocabulary:
            message = f"logit_bias has the token {highest}, and the model has only {model.loaded.vocabulary:,}."
            raise ApiError(message, "logit_bias", code="invalid_value")
        self.model, self.n, self.streams = model, fields.n, fields.stream
        self.wants_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self.choice_count = fields.n
        self.cursors = defaultdict[int, ReplyCursor](ReplyCursor)  # For each choice that has begun to stream.
        self.token_bytes: list[bytes] = []  # Set by `prepare`, if the request has logprobs.
        blank = model.blank_request()
        self.request = replace(
            blank,
            sampling=fields.sampling(blank.sampling, model.loaded.sampling),
            logit_bias=fields.logit_bias,
            schema_json=fields.response_format.schema_json if fields.response_format else None,
        )
        self._id, self._created = f"{self.ID_PREFIX}-{secrets.token_hex(12)}", int(time.time())

    @property
    @abstractmethod
    def preview(self) -> str:
        """Some of the prompt, by which a person can tell this request from others."""

    @abstractmethod
    def choice(self, index: int, reply: Reply) -> Json:
        """Return a finished reply as one of the response's choices."""

    @abstractmethod
    def choice_chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        """Yield a choice for each chunk that streams what the reply has gained since the last call."""

    async def prepare(self) -> None:
        """Do the work that need not wait for other requests, such as tokenizing."""
        if self.request.logprobs is not None:
            self.token_bytes = await self.model.token_bytes()

    async def generate(self, index: int, on_update: OnUpdate) -> None:
        """Have the engine generate one choice. The last call of `on_update` has the finished reply."""
        try:
            await self.model.client.generate(self.request_for(index), on_update)
        except BadInput:
            self.model.require_still_loaded()  # Another model's refusal says nothing about this request.
            raise

    def check(self, reply: Reply) -> None:
        """Raise an error rather than send a reply that is not what was asked for."""
        self.model.require_unchanged(reply.setup)
        if reply.finish_reason == "cancelled":
            raise Failure("The engine stopped this reply.", "Send the request again.")
        if self.request.logprobs is not None and reply.token_ids and not reply.logprobs:
            raise unsupported("logprobs", "This model's own generate() chooses its tokens, and gives none.")

    def request_for(self, index: int) -> Generate:
        sampling = with_seed_for_choice(self.request.sampling, index % self.n)
        return replace(self.request, id=secrets.token_hex(8), sent_at=time.time(), sampling=sampling)

    def chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.CHUNK_OBJECT, choices) | ({"usage": None} if self.wants_usage else {})

    def response(self, replies: list[Reply]) -> Json:
        choices = [self.choice(index, reply) for index, reply in enumerate(replies)]
        return self._envelope(self.OBJECT, choices) | {"usage": self.usage(replies), "notices": notices_of(replies)}

    def usage(self, replies: list[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = replies[:: self.n]
        prompt_tokens = sum(len(reply.prompt_token_ids) for reply in firsts)
        completion_tokens = sum(len(reply.token_ids) for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)},
        }

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model.id, "choices": choices}


def notices_of(replies: list[Reply]) -> list[str]:
    return list(dict.fromkeys(notice for reply in replies for notice in reply.notices))


def finish_reason_of(reply: Reply) -> str | None:
    if reply.finish_reason is None:
        return None
    return "stop" if reply.finish_reason in ("eos", "stop") else "length"


def token_text(data: bytes) -> str:
    """Spell a token as OpenAI does. One that holds only a part of a character is written as its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
