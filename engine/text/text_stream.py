"""Turning a reply's ids into its text: detokenize, cut at a stop string, then split the reasoning from the answer."""

from collections.abc import Collection, Sequence
from typing import Any

from tpuchat.engine.text.chat_template import Prompt
from tpuchat.engine.text.detokenize import Detokenizer, StopStrings
from tpuchat.engine.text.reasoning import Parts, Splitter, TagSplitter
from tpuchat.engine.text.response_template import TemplateSplitter, ToolCallSplitter
from tpuchat.protocol.records import ToolCall


class TextStream:
    """The text of one reply. Only `eos_ids` and the markers of its format are left out."""

    def __init__(self, tokenizer: Any, prompt: Prompt, eos_ids: Collection[int], stops: Sequence[str]) -> None:
        goes_on_from_prompt = prompt.reply_format is None or bool(prompt.prefill)
        self._detokenizer = Detokenizer(tokenizer, eos_ids, after=prompt.ids if goes_on_from_prompt else ())
        self._stops = StopStrings(stops)
        self._splitter = _splitter(tokenizer, prompt)

    @property
    def met_stop_string(self) -> bool:
        return self._stops.found

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._splitter.tool_calls()

    def feed(self, token: int) -> Parts:
        return self._splitter.feed(self._stops.feed(self._detokenizer.feed(token)))

    def finish(self, cancelled: bool) -> Parts:
        """Return the text that was held back in case a later token changed it."""
        rest = self._detokenizer.finish(drop_half_character=cancelled)
        return self._splitter.feed(self._stops.feed(rest, last=True), last=True)

    def notices(self) -> list[str]:
        return self._splitter.notices()


def _splitter(tokenizer: Any, prompt: Prompt) -> Splitter:
    if prompt.reply_format is None:
        return Splitter()
    calls = prompt.tool_call_format
    splitter: Splitter
    if template := getattr(tokenizer, "response_template", None):
        splitter = TemplateSplitter(tokenizer, template, prompt.text, prompt.prefill, calls.tools if calls else None)
    else:
        splitter = TagSplitter(prompt.text, prompt.reply_format.blocks, prompt.prefill)
    return ToolCallSplitter(splitter, tokenizer, calls.field, calls.tools) if calls and calls.field else splitter
