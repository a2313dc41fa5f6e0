"""Turns a stream of token ids into a stream of text, and cuts that text at stop strings."""

import re
from collections.abc import Collection, Sequence
from itertools import islice
from os.path import commonprefix
from typing import Any

from tokenizers.decoders import DecodeStream

_REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CLEAN_UP_REACH = 4  # clean_up_tokenization_spaces can later remove a space this many characters from the end.
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes one token at a time. The pieces add up to exactly what `tokenizer.decode` gives for the whole reply."""

    def __init__(self, tokenizer: Any, hidden_ids: Collection[int], after: Sequence[int] = ()) -> None:
        """With `after`, the text is what the tokens add to those, as with the space that starts a word."""
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        # Only whole characters serve as context, since half of one would change how the first new bytes decode.
        self._ids = list(islice(filter(self._is_whole_text, reversed(after)), _CONTEXT_TOKENS))[::-1]
        self._context_text = str(tokenizer.decode(self._ids))
        self._streamed_ids = len(self._ids)
        self._streamed_characters = 0
        # DecodeStream needs a Rust tokenizer and cannot clean up spaces. Without it, each step decodes all the ids.
        self._backend = None if tokenizer.clean_up_tokenization_spaces else getattr(tokenizer, "_tokenizer", None)
        self._stream = DecodeStream(skip_special_tokens=False)
        if self._backend is not None and self._ids:
            self._stream.step(self._backend, self._ids)

    def feed(self, token_id: int) -> str:
        """Add a token, and return the new text that no later token can change."""
        if token_id in self._hidden_ids:
            return ""
        self._ids.append(token_id)
        # Hold back byte tokens until their run ends, because one invalid byte changes how the whole run decodes.
        if self._is_byte(token_id):
            return ""
        if self._backend is None:
            return self._take_new(self._decode_all().rstrip(_REPLACEMENT_CHARACTER)[:-_CLEAN_UP_REACH])
        text: str = self._stream.step(self._backend, self._ids[self._streamed_ids :]) or ""
        self._streamed_ids = len(self._ids)
        self._streamed_characters += len(text)
        return text

    def finish(self, drop_half_character: bool) -> str:
        """Return the text that was held back. `drop_half_character` leaves out an incomplete last character."""
        return self._take_new(
            self._decode_all().rstrip(_REPLACEMENT_CHARACTER) if drop_half_character else self._decode_all()
        )

    def _decode_all(self) -> str:
        text = str(self._tokenizer.decode(self._ids))
        return text.removeprefix(commonprefix([text, self._context_text]))  # noqa: RUF071 (These are not paths.)

    def _is_byte(self, token_id: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(token_id) or ""))

    def _is_whole_text(self, token_id: int) -> bool:
        return not self._is_byte(token_id) and _REPLACEMENT_CHARACTER not in self._tokenizer.decode([token_id])

    def _take_new(self, text: str) -> str:
        """Return the part of `text` that has not been streamed yet, and count it as streamed."""
        new = text[self._streamed_characters :]
        self._streamed_characters += len(new)
        return new


class StopStrings:
    """Cuts a stream of text before its first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def feed(self, text: str, last: bool = False) -> str:
        """Return the text that is safe to emit. Unless this is the `last` call, hold back what may start a stop."""
        if self.found:
            return ""
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found = True
            return text[: min(starts)]
        held_length = 0 if last else max((overlap(text, stop) for stop in self._stops), default=0)
        safe = len(text) - held_length
        self._held = text[safe:]
        return text[:safe]


def overlap(text: str, marker: str) -> int:
    """Return the length of the longest suffix of `text` that is a prefix of `marker`."""
    return next((size for size in range(min(len(text), len(marker)), 0, -1) if text.endswith(marker[:size])), 0)
