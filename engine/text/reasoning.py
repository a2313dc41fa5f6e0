"""Separates a model's reasoning from its answer while the text streams."""

from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from tpuchat.engine.text.detokenize import overlap

TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}


class Parts(NamedTuple):
    reasoning: str = ""
    answer: str = ""


class Splitter(Protocol):
    """Splits each new piece of text into reasoning and answer. It may hold text back until `last` is true."""

    def feed(self, text: str, last: bool = False) -> Parts: ...


class AllAnswer:
    """A splitter that treats all text as the answer."""

    def feed(self, text: str, last: bool = False) -> Parts:
        return Parts(answer=text)


class TagSplitter:
    """Treats a tagged block at the very start of a reply as reasoning. A tag anywhere else is ordinary text.

    This is a state machine. `_step` moves from `_look_for_tag` to `_reason` to `_answer`.
    """

    def __init__(self, prompt: str) -> None:
        # Some chat templates end the prompt with the opening tag, so that the reply starts inside the block.
        self._closing = next((TAGS[tag] for tag in TAGS if prompt.rstrip().endswith(tag)), "")
        self._step = self._reason if self._closing else self._look_for_tag
        self._held = ""  # Text that may turn out to be part of a tag.
        self._skip_space = bool(self._closing)

    def feed(self, text: str, last: bool = False) -> Parts:
        text, self._held = self._held + text, ""
        if self._skip_space:
            text = text.lstrip()
            self._skip_space = not text
        return self._step(text, last)

    def _look_for_tag(self, text: str, last: bool) -> Parts:
        start = text.lstrip()
        for tag, closing in TAGS.items():
            if start.startswith(tag):
                self._closing, self._step, self._skip_space = closing, self._reason, True
                return self.feed(start.removeprefix(tag), last)
        if not last and any(tag.startswith(start) for tag in TAGS):
            self._held = text
            return Parts()
        self._step = self._answer
        return Parts(answer=text)

    def _reason(self, text: str, last: bool) -> Parts:
        reasoning, closed, rest = text.partition(self._closing)
        if closed:
            self._step, self._skip_space = self._answer, True
            return Parts(reasoning.rstrip(), self.feed(rest, last).answer)
        safe = text if last else text[: len(text) - overlap(text, self._closing)].rstrip()
        self._held = text[len(safe) :]
        return Parts(reasoning=safe)

    def _answer(self, text: str, last: bool) -> Parts:
        return Parts(answer=text)


class TemplateSplitter:
    """Splits with the tokenizer's own response parser, for tokenizers that have a `response_template`."""

    def __init__(self, tokenizer: Any, prompt: str) -> None:
        self._parser = tokenizer.get_response_parser(prefix=prompt)

    def feed(self, text: str, last: bool = False) -> Parts:
        events = []
        with suppress(ValueError):  # A malformed tool call or a missing field must not fail the reply.
            events += self._parser.feed(text)
            if last:
                events += self._parser.finalize()[1]
        chunks = [(event["field"], event["text"]) for event in events if event["type"] == "region_chunk"]
        reasoning = ("thinking", "reasoning", "reasoning_content")
        return Parts(
            "".join(chunk for field, chunk in chunks if field in reasoning),
            "".join(chunk for field, chunk in chunks if field not in reasoning),
        )
