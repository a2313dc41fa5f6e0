"""Holds a reply to a JSON schema. llguidance tells which tokens may come next, and the host's sampler bans the rest."""

import json
from collections.abc import Collection
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpuchat.engine.generation.closed_objects import closed
from tpuchat.engine.text.chat_template import Prompt
from tpuchat.engine.text.reply_format import Block
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput, install_hint, summarize
from tpuchat.text import one_line

# With no limit on white space, a small model can write it until the context is full.
_COMPILE_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,24}"}


def grammar_for(schema: str, prompt: Prompt, vocabulary: Vocabulary) -> str:
    """Return the grammar of a reply whose answer is JSON that matches `schema`. The model may reason freely before it.

    The grammar is in llguidance's dialect of Lark.
    """
    before, rules = [], []
    blocks = prompt.reply_format.own_blocks if prompt.reply_format else ()
    end_of_prompt = prompt.text.rstrip()
    for number, block in enumerate(block for block in blocks if block.is_reasoning):
        rules.append(_reasoning_rule(f"reasoning_{number}", block, prompt, vocabulary))
        if end_of_prompt.endswith(block.opening):  # The template has opened the block, so it must be closed.
            before = [f"reasoning_{number} SPACE?"]
            break
        if not end_of_prompt.endswith(block.closing):  # A template turns thinking off by closing the block.
            before.append(f"({_marker(block.opening, vocabulary)} reasoning_{number} SPACE?)?")
    # Some models put their answer in a block too.
    before += [f"({_marker(block.opening, vocabulary)})?" for block in blocks if not block.is_reasoning]
    answer = json.dumps(closed(json.loads(schema)) | {"x-guidance": _COMPILE_OPTIONS})
    return "\n".join(
        [f"start: {' '.join(before)} SPACE? answer", *rules, r"SPACE: /[ \n]{1,2}/", f"answer: %json {answer}"]
    )


def _marker(text: str, vocabulary: Vocabulary) -> str:
    """Spell a marker by the ids of its tokens, since text in a grammar never matches a special token."""
    ids = vocabulary.encode(text)
    return " ".join(f"<[{id}]>" for id in ids) if vocabulary.added_ids.intersection(ids) else json.dumps(text)


def _reasoning_rule(name: str, block: Block, prompt: Prompt, vocabulary: Vocabulary) -> str:
    """Return a rule for any text up to the block's closing marker. The reply cannot end inside it."""
    match vocabulary.encode(block.closing):
        case [closing_id] if closing_id in vocabulary.added_ids:
            excluded = ",".join(map(str, sorted({closing_id, *prompt.eos_ids(vocabulary)})))
            return f"{name}: <[^{excluded}]>* <[{closing_id}]>"
        case _:
            return f"{name}[lazy]: /(?s:.*)/ {json.dumps(block.closing)}"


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
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        if self._matcher.is_error():
            raise _refusal(f"The JSON schema cannot be enforced any further: {self._error()}.", "Give a simpler one.")
        # An output layer may have more rows than the tokenizer has tokens.
        banned = torch.from_numpy(np.pad(allowed, (0, len(scores) - len(allowed))) == 0)
        masked = scores.masked_fill(banned, -torch.inf)
        # If the generation config bans all that is left, as min_length bans EOS, then the schema wins.
        return masked.masked_fill(~banned, 0) if masked.max() == -torch.inf else masked

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise _refusal("The reply so far does not match the JSON schema.", "Regenerate it.")

    def _error(self) -> str:
        """llguidance goes on to quote our grammar, which the user has never seen."""
        return one_line(self._matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2], 300).rstrip(".")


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
