"""The markers that divide a reply into reasoning and answer, and the token that ends it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.engine.text.vocabulary import Vocabulary


class Block(NamedTuple):
    """A part of a reply that stands between two markers."""

    opening: str
    closing: str
    is_reasoning: bool = True


KNOWN_BLOCKS = (
    Block("<think>", "</think>"),
    Block("<thinking>", "</thinking>"),
    Block("<seed:think>", "</seed:think>"),  # Seed-OSS
    Block("<mm:think>", "</mm:think>"),  # MiniMax
    Block("[THINK]", "[/THINK]"),  # Mistral
    Block("◁think▷", "◁/think▷"),  # Kimi-VL
    Block("<|channel>thought", "<channel|>"),  # Gemma 4
    Block("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Block("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Block("<|START_RESPONSE|>", "<|END_RESPONSE|>", is_reasoning=False),
    Block("<|START_TEXT|>", "<|END_TEXT|>", is_reasoning=False),
    Block("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss, whose later messages repeat the role.
    Block("<|start|>assistant<|channel|>analysis<|message|>", "<|end|>"),
    Block("<|channel|>final<|message|>", "<|end|>", is_reasoning=False),
    Block("<|start|>assistant<|channel|>final<|message|>", "<|end|>", is_reasoning=False),
)
# These could be ordinary text, so they count only if the template has the text that they are listed under.
_BLOCKS_BY_MENTION = {
    "[BEGIN FINAL RESPONSE]": (  # Apriel
        Block("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        Block("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]", is_reasoning=False),
    ),
    "<response></response>": (Block("<response>", "</response>", is_reasoning=False),),  # Granite
}
_REASONING_TAG = re.compile(r"</([\w:-]*(?:think|thought|reasoning)[\w:-]*)>")
_USUAL_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>")


@dataclass(frozen=True)
class ReplyFormat:
    blocks: tuple[Block, ...] = KNOWN_BLOCKS
    end_of_turn_id: int | None = None  # Set only if the model's files do not call it EOS.
    own_blocks: tuple[Block, ...] = ()  # Those of `blocks` that the template itself mentions.


def of_template(template: ChatTemplate, vocabulary: Vocabulary) -> ReplyFormat:
    """Return the known blocks with any others that the template mentions, and the token that ends its turns."""
    blocks = [*KNOWN_BLOCKS, *(Block(f"<{tag}>", f"</{tag}>") for tag in _REASONING_TAG.findall(template.source))]
    for mention, its_blocks in _BLOCKS_BY_MENTION.items():
        blocks += its_blocks if mention in template.source else ()
    blocks = list(dict.fromkeys(blocks))
    own_blocks = tuple(block for block in blocks if _is_mentioned(block, template))
    return ReplyFormat(tuple(blocks), _end_of_turn_id(template, vocabulary, blocks), own_blocks)


def _is_mentioned(block: Block, template: ChatTemplate) -> bool:
    """Some templates have only the closing think tag, at which they cut the reasoning from earlier replies."""
    return block.opening in template.source or (block.closing.endswith("think>") and block.closing in template.source)


def _end_of_turn_id(template: ChatTemplate, vocabulary: Vocabulary, blocks: list[Block]) -> int | None:
    """Return the marker that the template puts after an answer, if it is one token and is not an EOS already."""

    def may_be_written(block: Block) -> bool:
        tokens = (
            vocabulary.text_of(id).strip() for id in vocabulary.encode(block.opening) if id in vocabulary.added_ids
        )
        return block.opening in template.source or any(token and token in block.opening for token in tokens)

    closings = {block.closing for block in blocks if may_be_written(block)}  # These come in the middle of a reply.
    for token_id in vocabulary.encode(template.after_an_answer()):
        text = vocabulary.text_of(token_id).strip()
        if text and text not in closings:
            is_new_marker = token_id in vocabulary.added_ids and token_id not in vocabulary.eos_ids
            # A model with no EOS at all may be meant to write on, so it stops only at a marker that is well known.
            return token_id if is_new_marker and (vocabulary.eos_ids or text in _USUAL_ENDS_OF_TURN) else None
    return None
