"""From a conversation to the ids that the model sees."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from tpuchat.errors import BadInput, summarize
from tpuchat.protocol.records import Turn
from tpuchat.text import plural

_DROP_AT_ONCE = 4  # Exchanges. Each drop changes the prompt's start and costs a whole prefill, so make them rare.
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass
class Prompt:
    ids: list[int]
    text: str
    stable_prefix_len: int  # How many of the ids will also begin the prompt of the next turn.
    dropped_messages: int = 0
    notices: list[str] = field(default_factory=list)


def common_prefix_len(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class PromptBuilder:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self.has_chat_template = bool(tokenizer.chat_template)

    def build(self, turns: list[Turn], raw: bool, reply_room: int) -> Prompt:
        """Leave out the oldest exchanges until `reply_room` tokens are free. The system prompt stays."""
        system = turns[:1] if turns[0].role == "system" else []
        rest = turns[len(system) :]
        starts = [0, *(index for index, turn in enumerate(rest) if index and turn.role == "user")]
        built: dict[int, Prompt | None] = {}

        def keeping_from(start: int) -> Prompt | None:
            if start not in built:
                built[start] = self._encode(system + rest[start:], raw)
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
            cause = f"The context holds {self._context:,} tokens, and this message with its template takes {size}."
            raise BadInput(cause, "Shorten it, or raise the context with --context N or /set context N.")
        if not prompt.ids:
            raise BadInput("The prompt has no tokens.", "Type a message.")
        if dropped := starts[first]:
            prompt.dropped_messages = dropped
            prompt.notices.append(f"The context is full: {plural(dropped, 'old message')} left out of the prompt.")
        return prompt

    def _encode(self, turns: list[Turn], raw: bool) -> Prompt | None:
        """Tokenize the turns. Returns None, without tokenizing megabytes, if the text is far too long to fit."""
        if sum(len(turn.content) for turn in turns) > self._context * _MAX_CHARACTERS_PER_TOKEN:
            return None
        if raw or not self.has_chat_template:
            text = "".join(turn.content for turn in turns)
            ids = self._tokenizer.encode(text)
            why = "--raw is set" if raw else "this model has no chat template"
            return Prompt(ids, text, len(ids), notices=[f"Completion mode: {why}, so it continues the text as typed."])
        turns, text, notices = self._acceptable(turns)
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        # The generation prompt, which may hold an opening think tag, can differ once the reply is part of the history.
        generation_prompt = text[common_prefix_len(text, self._render(turns, add_generation_prompt=False)) :]
        stable_prefix_len = len(ids) - len(self._tokenizer.encode(generation_prompt, add_special_tokens=False))
        return Prompt(ids, text, max(stable_prefix_len, 0), notices=notices)

    def _acceptable(self, turns: list[Turn]) -> tuple[list[Turn], str, list[str]]:
        """Change the turns as little as the template requires. Returns them, their text, and notices of the changes."""
        refusal: Exception | None = None
        for workarounds in ((), (_alternate,), (_fold_system,), (_fold_system, _alternate)):
            changed = turns
            for workaround in workarounds:
                changed = workaround(changed)
            try:
                text = self._render(changed, add_generation_prompt=True)
                if not self._ignores_system(changed, text):
                    return changed, text, [_NOTICES[workaround] for workaround in workarounds]
            except Exception as error:  # A template is a program, and can raise anything.
                refusal = refusal or error
        why = summarize(refusal) if refusal else "it leaves the system prompt out"
        raise BadInput(f"The model's chat template refuses this conversation: {why}", "Try a new chat, or --raw.")

    def _ignores_system(self, turns: list[Turn], text: str) -> bool:
        if turns[0].role != "system" or turns[0].content.strip() in text:
            return False
        return text == self._render([Turn("system", f"Not {turns[0].content}"), *turns[1:]], add_generation_prompt=True)

    def _render(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        return str(
            self._tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, tokenize=False)
        )


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Make the roles alternate, starting with the user."""
    runs = groupby(turns, key=lambda turn: turn.role)
    merged = [Turn(role, "\n\n".join(turn.content for turn in run)) for role, run in runs]
    first = 1 if merged[0].role == "system" else 0
    if merged[first:] and merged[first].role == "assistant":
        merged.insert(first, Turn("user", ""))
    return merged


def _fold_system(turns: list[Turn]) -> list[Turn]:
    """Move the system prompt into the first user message."""
    system = [turn.content for turn in turns if turn.role == "system"]
    rest = [turn for turn in turns if turn.role != "system"]
    if system and rest and rest[0].role == "user":
        system.append(rest.pop(0).content)
    return [Turn("user", "\n\n".join(system)), *rest] if system else rest


_NOTICES = {
    _alternate: "This model's template needs roles to alternate, so neighbouring messages of one role were joined.",
    _fold_system: "This model's template has no system role, so the system prompt leads the first message.",
}
