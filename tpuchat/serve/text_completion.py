"""/v1/completions, which continues text or token ids, and with `echo` gives the logprobs of the prompt too."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from tpuchat.errors import prompt_too_long
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import MAX_ALTERNATIVES, MAX_MESSAGE_CHARACTERS
from tpuchat.protocol.queries import Document, Encode, Encoded, ExplainPrompt, Piece, ScoreWindows, Window, WindowScore
from tpuchat.protocol.records import Reply, TokenLogprobs
from tpuchat.serve.completion import Completion, Json, OnUpdate, finish_reason_of, token_text
from tpuchat.serve.errors import ApiError
from tpuchat.serve.fields import CommonFields
from tpuchat.serve.served_model import ServedModel

MAX_CHOICES = 2048
_DEFAULT_TOKENS = 16  # As in OpenAI's API. A base model rarely ends by itself.
_MOST_CHARACTERS_PER_TOKEN = 256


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
        self._offsets = Counter[int]()  # For each choice, where in its text the next token begins.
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
        self._prompts = [await self._prompt_of(given) for given in self._given]

    async def generate(self, index: int, on_update: OnUpdate) -> None:
        prompt = self._prompts[index // self.n]
        if self._echo and self.request.logprobs is not None and not prompt.tokens:
            prompt.tokens = await self._score(prompt.ids, alternatives=self.request.logprobs)
        if self._generates:
            await super().generate(index, on_update)
        else:
            setup = loaded.setup if (loaded := self.model.client.state.loaded) else None
            on_update(Reply(prompt_token_ids=prompt.ids, finish_reason="length", setup=setup))

    def request_for(self, index: int) -> Generate:
        return replace(super().request_for(index), prompt_ids=self._prompts[index // self.n].ids)

    def choice(self, index: int, reply: Reply) -> Json:
        prompt = self._prompts[index // self.n]
        tokens = prompt.tokens + list(map(_scored, reply.logprobs))
        offsets = self._offsets_in_prompt(index) + self._offsets_in_reply(index, reply.logprobs)
        return self._choice(index, prompt.text + reply.text, tokens, offsets, finish_reason_of(reply))

    def choice_chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        if self._echo and index not in self.cursors:
            prompt = self._prompts[index // self.n]
            yield self._choice(index, prompt.text, prompt.tokens, self._offsets_in_prompt(index), None)
        new = self.cursors[index].advance(reply)
        if new.text or new.logprobs or reply.finish_reason:
            tokens, offsets = list(map(_scored, new.logprobs)), self._offsets_in_reply(index, new.logprobs)
            yield self._choice(index, new.text, tokens, offsets, finish_reason_of(reply))

    async def _prompt_of(self, given: str | list[int]) -> EncodedPrompt:
        client, context = self.model.client, self.model.loaded.setup.context
        if isinstance(given, list):
            ids = given
        elif len(given) > min(context * _MOST_CHARACTERS_PER_TOKEN, MAX_MESSAGE_CHARACTERS):
            raise prompt_too_long(context, f"this prompt has {len(given):,} characters")
        else:
            ids = (await client.ask(Encode([Document(given, "the prompt")]), list[Encoded]))[0].ids
        if not ids:
            raise ApiError("A prompt has no tokens.", "prompt", code="invalid_value")
        if len(ids) + self._generates > context:
            raise prompt_too_long(context, f"this prompt has {len(ids):,}")
        if max(ids) >= self.model.loaded.vocabulary:
            message = f"The prompt has the token {max(ids)}, and the model has only {self.model.loaded.vocabulary:,}."
            raise ApiError(message, "prompt", code="invalid_value")
        if not self._echo:
            return EncodedPrompt(ids)
        if isinstance(given, str):
            return EncodedPrompt(ids, given)
        return EncodedPrompt(
            ids, "".join(piece.text for piece in await client.ask(ExplainPrompt(ids, []), list[Piece]))
        )

    async def _score(self, ids: list[int], alternatives: int) -> list[ScoredToken]:
        """A token's logprob and its alternatives come from one tensor, so a greedy token's equals the top one's."""
        tokens = [ScoredToken(ids[0], None, [])]
        if len(ids) == 1:
            return tokens
        # Where shapes compile, each number of alternatives is another program, so there are only two.
        kept = 1 if alternatives <= 1 else MAX_ALTERNATIVES
        query = ScoreWindows([Window(ids, list(range(1, len(ids))))], self.model.loaded.setup.context, kept)
        [score] = await self.model.client.ask(query, list[WindowScore])
        assert score.top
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

    def _offsets_in_prompt(self, index: int) -> list[int]:
        """A token that the tokenizer added to the text, such as a BOS or a first word's space, takes no room in it."""
        prompt, offsets = self._prompts[index // self.n], []
        text, position, characters = prompt.text.encode(), 0, 0
        for token in prompt.tokens:
            offsets.append(characters)
            data = self.token_bytes[token.id]
            found = next((one for one in (data, data.lstrip(), b" " + data) if text.startswith(one, position)), b"")
            position, characters = position + len(found), characters + _characters_in(found)
        self._offsets[index] = len(prompt.text)
        return offsets

    def _offsets_in_reply(self, index: int, tokens: list[TokenLogprobs]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += _characters_in(self.token_bytes[token.id])
        return offsets


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _scored(token: TokenLogprobs) -> ScoredToken:
    return ScoredToken(token.id, token.logprob, [(other.id, other.logprob) for other in token.top])


def _characters_in(data: bytes) -> int:
    """Count the characters that begin in these UTF-8 bytes. Their other bytes look like 10xxxxxx."""
    return sum(byte >> 6 != 0b10 for byte in data)
