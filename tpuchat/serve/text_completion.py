"""Handles /v1/completions, which continues text or token ids, and with `echo` gives the prompt's logprobs too."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from tpuchat.errors import prompt_too_long
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import MAX_ALTERNATIVES, MAX_CHARACTERS_PER_TOKEN, MAX_MESSAGE_CHARACTERS
from tpuchat.protocol.queries import Document, Encode, Encoded, ExplainPrompt, Piece, ScoreWindows, Window, WindowScore
from tpuchat.protocol.records import Reply, TokenLogprobs
from tpuchat.serve import text_offsets
from tpuchat.serve.completion import Completion, Json, OnUpdate, finish_reason_of, token_text
from tpuchat.serve.errors import ApiError
from tpuchat.serve.fields import CommonFields
from tpuchat.serve.served_model import ServedModel
from tpuchat.serve.text_offsets import ReplyOffsets

MAX_CHOICES = 2048
_DEFAULT_TOKENS = 16  # As in OpenAI's API. A base model rarely ends by itself.


class TextFields(CommonFields, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None = None

    def prompts(self) -> list[str | list[int]]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        given = [self.prompt] if isinstance(self.prompt, str) or _is_ids(self.prompt) else self.prompt
        if not all(isinstance(one, str) or _is_ids(one) for one in given):
            message = "prompt must be text, a list of token ids from 0 up, or a list of either."
            raise ApiError(message, "prompt", code="invalid_value")
        if len(given) * self.n > MAX_CHOICES:
            raise ApiError(f"The prompts times n are over the limit of {MAX_CHOICES:,} choices.", "prompt")
        return given


class ScoredToken(NamedTuple):
    id: int
    logprob: float | None  # A prompt's first token has nothing to be predicted from.
    top: list[tuple[int, float]]  # The likeliest ids, each with its logprob.


@dataclass
class EncodedPrompt:
    ids: list[int]
    text: str = ""  # This and the tokens are set only for `echo`.
    tokens: list[ScoredToken] = field(default_factory=list)


class TextCompletion(Completion):
    FIELDS = TextFields
    PROMPT_FIELD = "prompt"
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, fields: TextFields, model: ServedModel) -> None:
        super().__init__(fields, model)
        self._given, self._echo, self._generates = fields.prompts(), fields.echo, fields.token_limit != 0
        self._prompts: list[EncodedPrompt] = []
        self._streamed_offsets: dict[int, ReplyOffsets] = {}  # For each choice that has begun to stream.
        self.choice_count = len(self._given) * self.n
        limit = self.request.sampling.max_new_tokens or _DEFAULT_TOKENS
        sampling = replace(self.request.sampling, max_new_tokens=limit)
        self.request = replace(self.request, sampling=sampling, logprobs=fields.logprobs)

    @property
    def preview(self) -> str:
        return first if isinstance(first := self._given[0], str) else " ".join(map(str, first[:40]))

    async def prepare(self) -> None:
        """Check every prompt before any is answered."""
        await super().prepare()
        self._prompts = [await self._encode(given) for given in self._given]

    async def generate(self, index: int, on_update: OnUpdate) -> None:
        prompt = self._prompt_for(index)
        if self._echo and self.request.logprobs is not None and not prompt.tokens:
            prompt.tokens = await self._score(prompt.ids, alternatives=self.request.logprobs)
        if self._generates:
            await super().generate(index, on_update)
        else:
            self.model.require_still_loaded()
            on_update(Reply(prompt_token_ids=prompt.ids, finish_reason="length", setup=self.model.loaded.setup))

    def request_for(self, index: int) -> Generate:
        return replace(super().request_for(index), prompt_ids=self._prompt_for(index).ids)

    def choice(self, index: int, reply: Reply) -> Json:
        prompt, generated = self._prompt_for(index), list(map(_scored, reply.logprobs))
        offsets = text_offsets.in_prompt(prompt.text, self._bytes_of(prompt.tokens))
        offsets += ReplyOffsets(len(prompt.text)).advance(self._bytes_of(generated))
        return self._choice(
            index, prompt.text + reply.text, prompt.tokens + generated, offsets, finish_reason_of(reply)
        )

    def choice_chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        if index not in self._streamed_offsets:
            prompt = self._prompt_for(index)
            self._streamed_offsets[index] = ReplyOffsets(len(prompt.text))
            if self._echo:
                offsets = text_offsets.in_prompt(prompt.text, self._bytes_of(prompt.tokens))
                yield self._choice(index, prompt.text, prompt.tokens, offsets, None)
        new = self.cursors[index].advance(reply)
        if new.text or new.logprobs or reply.finish_reason:
            generated = list(map(_scored, new.logprobs))
            offsets = self._streamed_offsets[index].advance(self._bytes_of(generated))
            yield self._choice(index, new.text, generated, offsets, finish_reason_of(reply))

    def _prompt_for(self, index: int) -> EncodedPrompt:
        return self._prompts[index // self.n]

    async def _encode(self, given: str | list[int]) -> EncodedPrompt:
        client, context = self.model.client, self.model.loaded.setup.context
        if isinstance(given, list):
            ids = given
        elif len(given) > min(context * MAX_CHARACTERS_PER_TOKEN, MAX_MESSAGE_CHARACTERS):
            raise prompt_too_long(context, f"this prompt has {len(given):,} characters")
        else:
            ids = (await client.ask(Encode([Document(given, "the prompt")]), list[Encoded]))[0].ids
        if not ids:
            raise ApiError("A prompt has no tokens.", "prompt", code="invalid_value")
        room_for_reply = 1 if self._generates else 0
        if len(ids) + room_for_reply > context:
            raise prompt_too_long(context, f"this prompt has {len(ids):,}")
        if max(ids) >= self.model.loaded.vocabulary:
            message = f"The prompt has the token {max(ids)}, and the model has only {self.model.loaded.vocabulary:,}."
            raise ApiError(message, "prompt", code="invalid_value")
        if not self._echo:
            return EncodedPrompt(ids)
        if isinstance(given, str):
            return EncodedPrompt(ids, given)
        pieces = await client.ask(ExplainPrompt(ids, []), list[Piece])
        return EncodedPrompt(ids, "".join(piece.text for piece in pieces))

    async def _score(self, ids: list[int], alternatives: int) -> list[ScoredToken]:
        """Return the logprobs of a prompt's tokens.

        lm-eval tells a greedy token by its logprob being exactly the top one. That holds, as both are from one tensor.
        """
        tokens = [ScoredToken(ids[0], None, [])]
        if len(ids) == 1:
            return tokens
        # On a TPU each top-k size compiles a program of its own, so only two sizes are used.
        kept = 1 if alternatives <= 1 else MAX_ALTERNATIVES
        query = ScoreWindows([Window(ids, list(range(1, len(ids))))], self.model.loaded.setup.context, kept)
        [score] = await self.model.client.ask(query, list[WindowScore])
        assert score.top
        # [len(ids) - 1, kept], flattened.
        top = list(zip(array("i", score.top.ids), array("f", score.top.logprobs), strict=True))
        for row, (id, loss) in enumerate(zip(ids[1:], score.losses, strict=True)):
            tokens.append(ScoredToken(id, -loss, top[row * kept : row * kept + alternatives]))
        return tokens

    def _choice(self, index: int, text: str, tokens: list[ScoredToken], offsets: list[int], finish: str | None) -> Json:
        logprobs = {
            "tokens": [self._token_text(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(self._top_by_token_text, tokens)),
            "text_offset": offsets,
        }
        wanted = self.request.logprobs is not None
        return {"index": index, "text": text, "logprobs": logprobs if wanted else None, "finish_reason": finish}

    def _top_by_token_text(self, token: ScoredToken) -> dict[str, float] | None:
        """The token itself is always among them. Of two that are spelled alike, the likelier one stays."""
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for id, logprob in [*token.top, (token.id, token.logprob)]:
            top.setdefault(self._token_text(id), logprob)
        return top

    def _token_text(self, token_id: int) -> str:
        return token_text(self.token_bytes[token_id])

    def _bytes_of(self, tokens: list[ScoredToken]) -> list[bytes]:
        return [self.token_bytes[token.id] for token in tokens]


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _scored(token: TokenLogprobs) -> ScoredToken:
    return ScoredToken(token.id, token.logprob, [(other.id, other.logprob) for other in token.top])
