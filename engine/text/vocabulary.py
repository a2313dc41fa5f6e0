"""A tokenizer together with the sets of token ids that the engine needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass
class Vocabulary:
    tokenizer: Any
    eos_ids: frozenset[int]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = {id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return frozenset(added | set(self.tokenizer.all_special_ids))

    @cached_property
    def added_ids(self) -> frozenset[int]:
        """The tokens that were added as markers, whether or not they are called special."""
        return self.special_ids.union(self.tokenizer.added_tokens_decoder)

    @property
    def sanitizes(self) -> bool:
        """Whether the tokenizer asks for special tokens in messages to be encoded as plain text."""
        return bool(getattr(self.tokenizer, "sanitize_control_tokens", False))

    def encode(self, text: str) -> list[int]:
        """Tokenize text that a template wrote. Its special tokens are real ones, and none is added."""
        options = {"sanitize_control_tokens": False} if self.sanitizes else {}
        return list(self.tokenizer(text, add_special_tokens=False, **options)["input_ids"])

    def text_of(self, token_id: int) -> str:
        """Return the text of a single token, including its leading space."""
        text: str = self.tokenizer.decode([token_id])
        # A SentencePiece token loses its leading space when it is decoded by itself.
        starts_word = (self.tokenizer.convert_ids_to_tokens(token_id) or "").startswith("▁")
        return f" {text}" if starts_word and not text.startswith(" ") else text
