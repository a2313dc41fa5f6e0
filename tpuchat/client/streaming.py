"""Follows a reply as it grows: builds it from the engine's events, and tells what is new since the last look."""

from collections.abc import Callable
from typing import NamedTuple

from tpuchat.protocol.messages import Snapshot, Token
from tpuchat.protocol.records import Reply, TokenLogprobs, ToolCall


class ReplyAccumulator:
    """Builds one reply from its events, and passes each new state of it to `on_update`."""

    def __init__(self, on_update: Callable[[Reply], None] | None) -> None:
        self._reply, self._on_update = Reply(), on_update

    def apply(self, event: Snapshot | Token) -> None:
        if isinstance(event, Snapshot):
            self._reply = event.reply
        else:
            event.add_to(self._reply)
        if self._on_update and self._reply.setup:  # With no setup, it has only been queued.
            self._on_update(self._reply)


class Delta(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprobs]


class ReplyCursor:
    """Remembers how much of one reply has been passed on. A client that falls behind gets many tokens at once."""

    def __init__(self) -> None:
        self._text = self._reasoning = self._tool_calls = self._logprobs = 0

    def advance(self, reply: Reply) -> Delta:
        """Return what the reply has gained since the last call."""
        delta = Delta(
            reply.text[self._text :],
            reply.reasoning[self._reasoning :],
            reply.tool_calls[self._tool_calls :],
            reply.logprobs[self._logprobs :],
        )
        self._text, self._reasoning = len(reply.text), len(reply.reasoning)
        self._tool_calls, self._logprobs = len(reply.tool_calls), len(reply.logprobs)
        return delta
