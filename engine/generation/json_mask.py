"""Constrained decoding: llguidance tells which tokens a grammar allows next, and the host's sampler bans the rest."""

from collections.abc import Collection
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput, install_hint, summarize
from tpuchat.text import one_line


class JsonMask:
    """Bans the tokens that would take one reply out of its grammar."""

    def __init__(self, grammar: str, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        """Raise BadInput if the grammar cannot be enforced for this model."""
        if not find_spec("llguidance"):
            raise _refusal("A JSON schema needs llguidance.", install_hint("serve"))
        if not eos_ids:
            raise _refusal("This model has no EOS token with which to end its JSON.", "Set eos_token_id in its config.")
        from llguidance import LLMatcher

        self._matcher = LLMatcher(_token_trie(vocabulary.tokenizer, tuple(sorted(eos_ids))), grammar, log_level=0)
        if self._matcher.is_error():
            raise _refusal(f"The JSON schema cannot be enforced: {self._error()}.", "Change that part of the schema.")

    def apply(self, scores: Tensor) -> Tensor:
        """scores: [vocabulary]."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        if self._matcher.is_error():
            raise _refusal(f"The JSON schema cannot be enforced any further: {self._error()}.", "Give a simpler one.")
        # An output layer may have more rows than the tokenizer has tokens.
        banned = torch.from_numpy(np.pad(allowed, (0, len(scores) - len(allowed))) == 0)
        masked = scores.masked_fill(banned, -torch.inf)
        if masked.max() == -torch.inf:  # The generation config has banned the rest, as min_length bans EOS.
            return masked.masked_fill(~banned, 0)
        return masked

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise _refusal("The reply so far does not match the JSON schema.", "Regenerate it.")

    def _error(self) -> str:
        """Return llguidance's error without the grammar that it quotes, which the user has never seen."""
        first_line = self._matcher.get_error().partition("\n")[0]
        reason = first_line.rpartition("JSON schema: ")[2]
        return one_line(reason, 300).rstrip(".")


@lru_cache(maxsize=1)
def _token_trie(tokenizer: Any, eos_ids: tuple[int, ...]) -> Any:
    """Return llguidance's view of the tokenizer, which takes about a second to build."""
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, eos_token=list(eos_ids))
    except ValueError as error:
        cause = f"llguidance cannot read this tokenizer: {summarize(error, 200)}"
        raise _refusal(cause, "A JSON schema needs a byte-level or SentencePiece tokenizer.json.") from error


def _refusal(cause: str, fix: str) -> BadInput:
    return BadInput(cause, fix, about="json_schema")
