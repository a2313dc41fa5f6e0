"""Builds the grammar of a reply that must match a JSON schema."""

import json

from tpuchat.engine.generation.schema_reading import Schema
from tpuchat.engine.text.chat_template import Prompt
from tpuchat.engine.text.reply_format import Block
from tpuchat.engine.text.vocabulary import Vocabulary

# White space is limited, or a small model may write it until the context is full.
_COMPILE_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,24}"}


def grammar_for(schema: Schema, prompt: Prompt, vocabulary: Vocabulary) -> str:
    """Return the grammar of a reply whose answer is JSON that matches `schema`. The model may reason freely before it.

    The grammar is in llguidance's dialect of Lark. For a model that may think, it begins:

        start: ("<think>" reasoning_0 SPACE?)? SPACE? answer
    """
    preamble, rules = [], []
    blocks = prompt.reply_format.own_blocks if prompt.reply_format else ()
    end_of_prompt = prompt.text.rstrip()
    for number, block in enumerate(block for block in blocks if block.is_reasoning):
        rules.append(_reasoning_rule(f"reasoning_{number}", block, prompt, vocabulary))
        if end_of_prompt.endswith(block.opening):  # The template has opened the block, so only its rest can come.
            preamble = [f"reasoning_{number} SPACE?"]
            break
        if not end_of_prompt.endswith(block.closing):  # A template turns thinking off by closing the block.
            preamble.append(f"({_marker(block.opening, vocabulary)} reasoning_{number} SPACE?)?")
    # Some models put their answer in a block too.
    preamble += [f"({_marker(block.opening, vocabulary)})?" for block in blocks if not block.is_reasoning]
    answer = json.dumps(schema | {"x-guidance": _COMPILE_OPTIONS})
    return "\n".join(
        [f"start: {' '.join(preamble)} SPACE? answer", *rules, r"SPACE: /[ \n]{1,2}/", f"answer: %json {answer}"]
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
