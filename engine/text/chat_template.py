"""From a conversation to the ids that the model sees."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from tpuchat.engine.text import reply_format, workarounds
from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.engine.text.reasoning import TagSplitter
from tpuchat.engine.text.reply_format import ReplyFormat
from tpuchat.engine.text.tool_calls import ToolCallFormat
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput, prompt_too_long
from tpuchat.protocol.options import MAX_CHARACTERS_PER_TOKEN
from tpuchat.protocol.records import Turn
from tpuchat.text import plural

_DROP_AT_ONCE = 4  # Exchanges. Each drop changes the prompt's start and costs a whole prefill, so make them rare.
_TOKENS_NAMED = 3


@dataclass
class Prompt:
    ids: list[int]
    text: str
    stable_prefix_len: int  # How many of the ids will also begin the prompt of the next turn.
    dropped_messages: int = 0
    notices: list[str] = field(default_factory=list)
    reply_format: ReplyFormat | None = None  # None in completion mode.
    prefill: str = ""  # The end of `text`, if that is a message of the assistant's which the reply continues.
    tool_call_format: ToolCallFormat | None = None  # None unless the reply is to be searched for tool calls.

    @property
    def end_of_turn_id(self) -> int | None:
        """The token that ends a reply although it is no EOS, if there is one."""
        return self.reply_format.end_of_turn_id if self.reply_format else None

    def eos_ids(self, vocabulary: Vocabulary) -> frozenset[int]:
        """Return every token that ends a reply to this prompt."""
        return vocabulary.eos_ids if self.end_of_turn_id is None else vocabulary.eos_ids | {self.end_of_turn_id}


def common_prefix_len(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class PromptBuilder:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate | None, context: int) -> None:
        """With no `template`, the turns are simply joined, for the model to complete."""
        self._vocabulary, self._template, self._context = vocabulary, template, context

    def build(self, turns: list[Turn], reply_room: int, keep_all: bool = False) -> Prompt:
        """Leave out the oldest exchanges until `reply_room` tokens are free. The system prompt is always kept.

        With `keep_all`, nothing is left out.
        """
        system = turns[:1] if turns[0].role == "system" else []
        rest = turns[len(system) :]
        later_exchanges = [index for index, turn in enumerate(rest) if index and turn.role == "user"]
        starts = [0] if keep_all else [0, *later_exchanges]
        built: dict[int, Prompt | None] = {}

        def keeping_from(start: int) -> Prompt | None:
            if start not in built:
                built[start] = self._encode(system + rest[start:])
            return built[start]

        def fits(start: int) -> bool:
            prompt = keeping_from(start)
            return prompt is not None and len(prompt.ids) + reply_room <= self._context

        first = 0 if fits(0) else min(bisect_left(starts, True, key=fits), len(starts) - 1)
        if len(starts) - first >= 2 * _DROP_AT_ONCE:
            first = math.ceil(first / _DROP_AT_ONCE) * _DROP_AT_ONCE
        prompt = keeping_from(starts[first])
        if prompt is None or len(prompt.ids) >= self._context:
            size = f"{len(prompt.ids):,} tokens" if prompt else "far more"
            what = "conversation" if keep_all else "message"
            raise prompt_too_long(self._context, f"this {what} with its template takes {size}")
        if not prompt.ids:
            raise BadInput("The prompt has no tokens.", "Type a message.")
        if dropped := starts[first]:
            prompt.dropped_messages = dropped
            prompt.notices.append(f"The context is full: {plural(dropped, 'old message')} left out of the prompt.")
        if self._template:
            prompt.reply_format = reply_format.of_template(self._template, self._vocabulary)
        prompt.notices += self._notices_of_special_tokens(prompt, system + rest[dropped:])
        return prompt

    def _encode(self, turns: list[Turn]) -> Prompt | None:
        """Tokenize the turns. Returns None, without tokenizing megabytes, if the text is far too long to fit."""
        vocabulary, template = self._vocabulary, self._template
        if sum(len(turn.content) for turn in turns) > self._context * MAX_CHARACTERS_PER_TOKEN:
            return None
        if template is None:
            text = "".join(turn.content for turn in turns)
            ids = vocabulary.tokenizer.encode(text)
            return Prompt(ids, text, len(ids))
        turns, text, notices = workarounds.acceptable(template, whole_messages(turns))
        ids = template.sanitized_ids(turns) if vocabulary.sanitizes else vocabulary.encode(text)
        history, prefill = turns, ""
        if turns[-1].role == "assistant":
            history, prefill = turns[:-1], text[text.rfind((turns[-1].content or turns[-1].reasoning).strip()) :]
        # The generation prompt, which may hold an opening think tag, can differ once the reply is part of the history.
        generation_prompt = text[common_prefix_len(text, template.probe(history, for_reply=False)) :]
        stable_prefix_len = len(ids) - len(vocabulary.encode(generation_prompt))
        return Prompt(ids, text, max(stable_prefix_len, 0), notices=notices, prefill=prefill)

    def _notices_of_special_tokens(self, prompt: Prompt, turns: list[Turn]) -> list[str]:
        """Say where what the user typed has become a special token, and so is no longer read as text."""
        vocabulary, notices = self._vocabulary, []
        typed = "\n".join(turn.content for turn in turns if turn.role != "assistant")
        spellings = {vocabulary.text_of(id).strip(): id for id in vocabulary.special_ids.intersection(prompt.ids)}
        found = sorted((spelling for spelling in spellings if spelling and spelling in typed), key=typed.find)
        if found and not vocabulary.sanitizes:
            named = ", ".join(found[:_TOKENS_NAMED]) + (" and others" if found[_TOKENS_NAMED:] else "")
            what = "a special token" if len(found) == 1 else "special tokens"
            notices.append(f"The model reads {named} in your message as {what}, not as text.")
        unknown = vocabulary.tokenizer.unk_token
        if spellings.get(unknown) is not None and unknown not in prompt.text + (vocabulary.tokenizer.bos_token or ""):
            notices.append(f"The tokenizer has no token for a part of the prompt, so the model reads {unknown} there.")
        return notices


def whole_messages(turns: list[Turn]) -> list[Turn]:
    """Join each continuation to the message that it continues, and leave out earlier replies that have no answer."""
    joined: list[Turn] = []
    for turn in turns:
        if turn.continues and joined and joined[-1].role == "assistant":
            start = joined.pop()
            # If the reply went on reasoning, then the start's text had opened a block of reasoning.
            thought, answer = TagSplitter("").feed(start.content, last=True) if turn.reasoning else ("", start.content)
            reasoning = start.reasoning + thought + turn.reasoning
            turn = Turn("assistant", answer + turn.content, reasoning, cut_short=turn.cut_short)
        joined.append(turn)
    return [turn for turn in joined if not turn.is_empty_reply or turn is joined[-1]]
