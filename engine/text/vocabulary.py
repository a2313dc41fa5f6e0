"""A tokenizer together with the sets of token ids that the engine needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tpuchat.engine.text import reasoning


@dataclass
class Vocabulary:
    tokenizer: Any
    eos_ids: frozenset[int]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = {id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return frozenset(added | set(self.tokenizer.all_special_ids))

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        """The ids that are left out of a reply's text: EOS, and special tokens other than reasoning tags."""
        tags = {*reasoning.TAGS, *reasoning.TAGS.values()}
        return frozenset(id for id in self.special_ids if self.text_of(id) not in tags) | self.eos_ids

    def text_of(self, token_id: int) -> str:
        """Return the text of a single token, including its leading space."""
        text: str = self.tokenizer.decode([token_id])
        # A SentencePiece token loses its leading space when it is decoded by itself.
        starts_word = (self.tokenizer.convert_ids_to_tokens(token_id) or "").startswith("▁")
        return f" {text}" if starts_word and not text.startswith(" ") else text
