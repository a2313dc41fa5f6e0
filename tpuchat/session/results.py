"""A finished reply as programs get it, from `ask --json` and from the Python API."""

from dataclasses import dataclass
from typing import Any, Self

from tpuchat.protocol import records
from tpuchat.protocol.options import Sampling, Thinking
from tpuchat.protocol.records import Beam, Compile, FinishReason, Timings, TokenLogprobs

_SETUP_FIELDS = ("model", "revision", "device", "adapter", "tokenizer", "dtype", "quantize", "tp_size")


@dataclass(frozen=True, repr=False)
class Reply:
    """A model's reply, with how it was made. `str(reply)` is its text."""

    text: str
    reasoning: str
    token_ids: list[int]  # With a final EOS.
    prompt_token_ids: list[int]
    cached_tokens: int  # How many of the prompt's tokens were already in the KV cache.
    dropped_messages: int  # How many old messages were left out of the prompt to make it fit.
    finish_reason: FinishReason
    compiles: list[Compile]
    timings: Timings
    sampling: Sampling  # With the model's defaults and the seed filled in.
    thinking: Thinking | None  # What the chat template's switch was set to.
    model: str | None  # This, `device`, `dtype` and `tp_size` are None if the reply was cancelled before it began.
    revision: str | None
    device: str | None
    adapter: str | None
    tokenizer: str | None
    dtype: str | None
    quantize: str | None
    tp_size: int | None
    chat_id: str | None  # None if the reply was not saved.
    notices: list[str]
    logprobs: list[TokenLogprobs] | None  # None unless the `logprobs` setting is given.
    beams: list[Beam] | None  # None unless it came from a beam search.

    @classmethod
    def of(cls, reply: records.Reply, notices: list[str], has_logprobs: bool, chat_id: str | None = None) -> Self:
        """`notices` come before the reply's own."""
        of_setup: dict[str, Any] = {name: reply.setup and getattr(reply.setup, name) for name in _SETUP_FIELDS}
        return cls(
            text=reply.text,
            reasoning=reply.reasoning,
            token_ids=reply.token_ids,
            prompt_token_ids=reply.prompt_token_ids,
            cached_tokens=reply.cached_tokens,
            dropped_messages=reply.dropped_messages,
            finish_reason=reply.finish_reason or "cancelled",
            compiles=reply.compiles,
            timings=reply.timings,
            sampling=reply.sampling,
            thinking=reply.thinking,
            **of_setup,
            chat_id=chat_id,
            notices=list(dict.fromkeys(notices + reply.notices)),
            logprobs=reply.logprobs if has_logprobs else None,
            beams=reply.beams or None,
        )

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Reply(text={self.text!r}, finish_reason={self.finish_reason!r}, ...)"


def as_json(reply: Reply) -> dict[str, object]:
    optional = ("logprobs", "beams")
    return {name: value for name, value in vars(reply).items() if value is not None or name not in optional}
