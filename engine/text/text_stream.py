"""Turning a reply's ids into its text: detokenize, cut at a stop string, then split the reasoning from the answer."""

from collections.abc import Sequence

from tpuchat.engine.text import reasoning
from tpuchat.engine.text.detokenize import Detokenizer, StopStrings
from tpuchat.engine.text.vocabulary import Vocabulary


class TextStream:
    def __init__(self, vocabulary: Vocabulary, prompt: str, raw: bool, stops: Sequence[str]) -> None:
        self._splitter, hidden_ids = _splitter(vocabulary, prompt, raw)
        self._detokenizer = Detokenizer(vocabulary.tokenizer, hidden_ids)
        self._stops = StopStrings(stops)

    @property
    def met_stop_string(self) -> bool:
        return self._stops.found

    def feed(self, token: int) -> reasoning.Parts:
        return self._splitter.feed(self._stops.feed(self._detokenizer.feed(token)))

    def finish(self, cancelled: bool) -> reasoning.Parts:
        """Return the text that was held back in case a later token changed it."""
        rest = self._detokenizer.finish(drop_half_character=cancelled)
        return self._splitter.feed(self._stops.feed(rest, last=True), last=True)


def _splitter(vocabulary: Vocabulary, prompt: str, raw: bool) -> tuple[reasoning.Splitter, frozenset[int]]:
    """Choose how to find the reasoning. Also returns the ids that are left out of the text."""
    if raw or not vocabulary.tokenizer.chat_template:
        return reasoning.AllAnswer(), vocabulary.special_ids | vocabulary.eos_ids
    if getattr(vocabulary.tokenizer, "response_template", None):
        return reasoning.TemplateSplitter(vocabulary.tokenizer, prompt), vocabulary.eos_ids
    return reasoning.TagSplitter(prompt), vocabulary.hidden_ids
