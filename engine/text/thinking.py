"""Translates the `thinking` setting into the variables of one chat template.

Templates have no common name for their switch. A variable counts as one if its name fits and it changes the prompt.
"""

import re
from itertools import product
from typing import Any, NamedTuple

from tpuchat.engine.text.jinja_template import QUESTION, ChatTemplate
from tpuchat.protocol.options import Thinking
from tpuchat.protocol.records import Turn

_SWITCH_NAME = re.compile(r"think|reason")
_EFFORT_NAME = re.compile(r"(think|reason).*(effort|level)")
_BUDGET_NAME = re.compile(r"(think|reason).*budget")
_NEGATIVE_NAME = re.compile(r"(no|skip|disable)_?(think|reason)")
_WORDS_FOR_ON = ("enabled", "on", "thinking", "think")
_WORDS_FOR_OFF = ("disabled", "off", "none", "no_think", "chat")
_BUDGETS = {"low": 512, "medium": 2048, "high": 8192}  # In tokens.


class Choice(NamedTuple):
    arguments: dict[str, Any]
    applied: Thinking | None  # What the arguments amount to. None if the template has no switch.
    notice: str = ""


def choose(template: ChatTemplate, wanted: Thinking, system: list[Turn]) -> Choice:
    """Return the nearest thing to `wanted` that the template offers. Some offer less beside a `system` prompt."""
    switches = _Switches(template, system)
    on, off = switches.on_and_off()
    levels = {level: found for level in _BUDGETS if (found := switches.for_level(level, on))}
    if not (off or levels):
        beside = " beside this system prompt" if system and choose(template, wanted, []).applied else ""
        return Choice({}, None, f"The chat template has no thinking switch{beside}, so thinking {wanted} is ignored.")
    if wanted == "on":
        return Choice(on, "on")
    if wanted in levels:
        return Choice(on | levels[wanted], wanted)
    if wanted != "off":
        return Choice(on, "on", f"The chat template has no thinking level {wanted}, so thinking is simply on.")
    if off:
        return Choice(off, "off")
    if "low" in levels:
        return Choice(levels["low"], "low", "The chat template cannot turn thinking off, so it is set to low.")
    return Choice({}, "on", "The chat template cannot turn thinking off.")


class _Switches:
    """Finds a template's switches by rendering one question with different values."""

    def __init__(self, template: ChatTemplate, system: list[Turn]) -> None:
        self._template = template
        question = [Turn("user", QUESTION)]
        self._chat = system + question if template.probe(system + question) else question
        self._names = sorted(filter(_SWITCH_NAME.search, template.variables))

    def on_and_off(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments that turn thinking on, and those that turn it off."""
        on, off = {}, {}
        for name in self._names:
            for on_value, off_value in self._candidates(name):
                when_on, when_off = self._render({name: on_value}), self._render({name: off_value})
                # A variable for free text would only print True or False, and is no switch.
                differs = when_on.replace("True", "False") != when_off.replace("True", "False")
                if when_on and when_off and differs:
                    on[name], off[name] = on_value, off_value
                    break
        return on, off

    def for_level(self, level: str, on: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that set a level, or none if the template treats it as it would any unknown word."""
        efforts = [name for name in self._names if _EFFORT_NAME.search(name)]
        arguments: dict[str, Any] = dict.fromkeys(efforts, level)
        arguments |= {name: _BUDGETS[level] for name in self._names if _BUDGET_NAME.search(name)}
        if f"{level}_effort" in self._template.variables:
            arguments[f"{level}_effort"] = True
        prompt = self._render(on | arguments)
        return arguments if prompt and prompt != self._render(on | dict.fromkeys(efforts, "unknown")) else {}

    def _candidates(self, name: str) -> list[tuple[Any, Any]]:
        """Return the pairs of values, for on and for off, that a variable of this name may take."""
        if _BUDGET_NAME.search(name):
            return [(-1, 0)]
        words_for_off = self._quoted(_WORDS_FOR_OFF)
        if _EFFORT_NAME.search(name):
            # A template that only prints its effort would print any word, and the model would not know that word.
            compared = [word for word in words_for_off if self._is_understood(name, word)]
            return [(level, word) for word in compared for level in ("medium", "high")]
        if name.endswith(("mode", "type")):
            return [*product(self._quoted(_WORDS_FOR_ON) or ["enabled"], words_for_off or ["disabled"]), (True, False)]
        return [(False, True) if _NEGATIVE_NAME.match(name) else (True, False)]

    def _is_understood(self, name: str, word: str) -> bool:
        return self._render({name: word}) != self._render({name: "unknown"}).replace("unknown", word)

    def _quoted(self, words: tuple[str, ...]) -> list[str]:
        return [word for word in words if re.search(f"""['"]{word}['"]""", self._template.source)]

    def _render(self, arguments: dict[str, Any]) -> str:
        return self._template.probe(self._chat, **arguments)
