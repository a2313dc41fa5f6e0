"""Separates a model's reasoning from its answer while the text streams."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tpuchat.engine.text.detokenize import overlap
from tpuchat.engine.text.reply_format import KNOWN_BLOCKS, Block
from tpuchat.protocol.records import ToolCall


class Parts(NamedTuple):
    reasoning: str = ""
    answer: str = ""


class Splitter:
    """Splits each new piece of text into reasoning and answer. This base class treats all of it as the answer."""

    def feed(self, text: str, last: bool = False) -> Parts:
        """Return what is certain so far. Text may be held back until `last` is true."""
        return Parts(answer=text)

    def notices(self) -> list[str]:
        """Once the reply has ended, report any text that went into neither part."""
        return []

    def tool_calls(self) -> list[ToolCall]:
        """Return the calls that have been read so far."""
        return []


class Paragraphs:
    """Collects the streamed text of several blocks. Each is stripped, and a blank line stands between them."""

    def __init__(self) -> None:
        self._ready = ""
        self._space = ""  # White space that is emitted only if more text follows it.
        self._has_text = self._is_inside = False

    def add(self, text: str, strip_end: bool = True) -> None:
        if not self._is_inside:
            if not (text := text.lstrip()):
                return
            self._space, self._has_text, self._is_inside = "\n\n" if self._has_text else "", True, True
        text = self._space + text
        certain = text.rstrip() if strip_end else text
        self._ready, self._space = self._ready + certain, text[len(certain) :]

    def add_verbatim(self, text: str) -> None:
        self._is_inside = self._has_text = True
        self.add(text, strip_end=False)

    def end_block(self) -> None:
        self._space, self._is_inside = "", False

    def take(self) -> str:
        """Return the text that has become certain since the last call."""
        ready, self._ready = self._ready, ""
        return ready

    def forget(self) -> None:
        """Drop the text so far, which was the prompt's, but go on in the same block."""
        self._ready = self._space = ""
        self._has_text = self._is_inside


class TagSplitter(Splitter):
    """Splits a reply that begins with marked blocks. Once plain text has begun, any marker is ordinary text.

    This is a state machine. `_step` goes between `_look_for_block` and `_read_block`, and ends at `_read_plain_text`.
    """

    def __init__(self, prompt: str, blocks: Sequence[Block] = KNOWN_BLOCKS, prefill: str = "") -> None:
        """`prefill` is the end of `prompt`, if that is a message which the reply continues."""
        self._blocks = blocks
        self._reasoning, self._answer = Paragraphs(), Paragraphs()
        self._held = ""  # Text that may turn out to be part of a marker.
        # Some chat templates end the prompt with an opening marker, so that the reply starts inside the block.
        before = prompt.removesuffix(prefill).rstrip()
        self._block = next((block for block in blocks if before.endswith(block.opening)), None)
        self._step = self._read_block if self._block else self._look_for_block
        if prefill:
            self.feed(prefill, last=True)
            self._reasoning.forget()
            self._answer.forget()

    def feed(self, text: str, last: bool = False) -> Parts:
        text, self._held = self._held + text, ""
        while text:
            text = self._step(text, last)  # Each step returns the text that it leaves to the next.
        return Parts(self._reasoning.take(), self._answer.take())

    def _look_for_block(self, text: str, last: bool) -> str:
        markers = {block.opening: block for block in self._blocks}
        if self._block is None:  # A model may skip its reasoning by writing only the closing tag.
            markers |= {block.closing: block for block in self._blocks if block.closing.endswith("think>")}
        start = _without_space(text)  # Some tokenizers decode special tokens with spaces between them.
        for marker, block in markers.items():
            if start.startswith(_without_space(marker)):
                self._block = block
                if marker == block.opening:
                    self._step = self._read_block
                return _after(marker, text)
        if not last and any(_without_space(marker).startswith(start) for marker in markers):
            self._held = text
            return ""
        self._step = self._read_plain_text
        return text

    def _read_block(self, text: str, last: bool) -> str:
        assert self._block
        closing, part = self._block.closing, self._reasoning if self._block.is_reasoning else self._answer
        inside, closed, rest = text.partition(closing)
        if not closed:
            safe = len(text) if last else len(text) - overlap(text, closing)
            part.add(text[:safe])
            self._held = text[safe:]
            return ""
        part.add(inside)
        part.end_block()
        self._step = self._look_for_block
        opens_another = any(block.opening == closing for block in self._blocks)
        return closing + rest if opens_another else rest

    def _read_plain_text(self, text: str, last: bool) -> str:
        if self._block:
            self._answer.add(text, strip_end=False)
        else:
            self._answer.add_verbatim(text)
        return ""


def _without_space(text: str) -> str:
    return "".join(text.split())


def _after(marker: str, text: str) -> str:
    """Remove the marker from the start of `text`, with any white space before it or within it."""
    return re.sub("^" + "".join(rf"\s*{re.escape(letter)}" for letter in _without_space(marker)), "", text)
