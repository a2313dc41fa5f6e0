"""From a stream of ids to a stream of text that adds up to exactly what the tokenizer decodes."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CLEAN_UP_REACH = 4  # clean_up_tokenization_spaces can take back a space this far from the end.


class Detokenizer:
    def __init__(self, tokenizer: Any, hidden_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        self._ids: list[int] = []
        self._streamed_ids = 0
        self._streamed_characters = 0
        self._backend = None if tokenizer.clean_up_tokenization_spaces else getattr(tokenizer, "_tokenizer", None)
        self._stream = DecodeStream(skip_special_tokens=False)

    def feed(self, token_id: int) -> str:
        """The text that no later token can change."""
        if token_id in self._hidden_ids:
            return ""
        self._ids.append(token_id)
        # A run of byte tokens is decoded as a whole: one bad byte at its end spoils the characters before it.
        if _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(token_id) or ""):
            return ""
        if self._backend is None:
            return self._take_new(self._decode_all().rstrip(_REPLACEMENT_CHARACTER)[:-_CLEAN_UP_REACH])
        text: str = self._stream.step(self._backend, self._ids[self._streamed_ids :]) or ""
        self._streamed_ids = len(self._ids)
        self._streamed_characters += len(text)
        return text

    def finish(self, drop_half_character: bool) -> str:
        return self._take_new(
            self._decode_all().rstrip(_REPLACEMENT_CHARACTER) if drop_half_character else self._decode_all()
        )

    def _decode_all(self) -> str:
        return str(self._tokenizer.decode(self._ids))

    def _take_new(self, text: str) -> str:
        new = text[self._streamed_characters :]
        self._streamed_characters += len(new)
        return new


class StopStrings:
    """Cuts a stream before its first stop string, holding back whatever may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def feed(self, text: str, last: bool = False) -> str:
        if self.found:
            return ""
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found = True
            return text[: min(starts)]
        safe = len(text) - (0 if last else max((overlap(text, stop) for stop in self._stops), default=0))
        self._held = text[safe:]
        return text[:safe]


def overlap(text: str, marker: str) -> int:
    """How many of the last characters of `text` could be the start of `marker`."""
    return next((size for size in range(min(len(text), len(marker)), 0, -1) if text.endswith(marker[:size])), 0)
