"""A chat template, and what can be learned about it by rendering small conversations."""

import inspect
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _get_template_variables

from tpuchat.errors import BadInput, summarize
from tpuchat.protocol.records import Role, ToolCall, Turn

# The words of a probe are digits, so that they come through a template that escapes text or changes its case.
QUESTION, ANSWER, _FOLLOW_UP, _THOUGHT = "70414101", "70414102", "70414103", "70414104"
_PARAMETERS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
_RESERVED = (_PARAMETERS | {"messages", "conversations"}) - {"tools", "documents", "kwargs"}
_SPLITS_AT_THINK_TAG = re.compile(r"""split\(\s*['"]</think>""")

Message = dict[str, Any]


class ChatTemplate:
    """Renders turns with the tokenizer, after putting each into the form that this template reads."""

    def __init__(self, tokenizer: Any, source: str, name: str, arguments: Mapping[str, Any]) -> None:
        """`name` begins the error messages, and `arguments` are the values of the template's variables."""
        self.source, self.name, self.arguments = source, name, dict(arguments)
        self._tokenizer = tokenizer
        if reserved := sorted(_RESERVED & arguments.keys()):
            cause = f"{reserved[0]} cannot be a template argument, since tpuchat sets it."
            raise BadInput(cause, "Leave it out.", about="template_args")
        try:
            self.variables: frozenset[str] = _get_template_variables(source)
        except TemplateSyntaxError as error:
            cause = f"{name} is not valid Jinja at line {error.lineno}: {summarize(error)}"
            raise BadInput(cause, "Correct that line, or give another template with --chat-template FILE.") from error

    def render(self, turns: list[Turn], for_reply: bool = True) -> str:
        """Return the text of the turns. With `for_reply`, it ends where the model is to go on writing."""
        return str(self._apply(self._messages(turns), tokenize=False, **_ending(turns, for_reply)))

    def sanitized_ids(self, turns: list[Turn], for_reply: bool = True) -> list[int]:
        """Return the prompt's ids, for a tokenizer that encodes the special tokens in messages as plain text."""
        return list(self._apply(self._messages(turns), return_dict=False, **_ending(turns, for_reply)))

    def probe(self, turns: list[Turn], for_reply: bool = True, **arguments: Any) -> str:
        """Like `render`, but with more `arguments`, and returning "" if the template refuses."""
        return self._try(self._messages(turns), **_ending(turns, for_reply), **arguments)

    def after_an_answer(self) -> str:
        """Return the text that the template puts after the assistant's words."""
        exchange = [Turn("user", QUESTION), Turn("assistant", ANSWER)]
        at_the_end = self.probe(exchange, for_reply=False).partition(ANSWER)[2]
        if at_the_end.strip():
            return at_the_end
        # Some templates end a turn only by starting the next.
        return self.probe([*exchange, Turn("user", _FOLLOW_UP)]).partition(ANSWER)[2].partition(_FOLLOW_UP)[0]

    def _messages(self, turns: list[Turn]) -> list[Message]:
        messages = [_message(turn.role, turn.content, turn.role in self._roles_in_parts) for turn in turns]
        for turn, message in zip(turns, messages, strict=True):
            message |= {field: value for field in ("name", "tool_call_id") if (value := getattr(turn, field))}
            if turn.tool_calls:
                message["tool_calls"] = list(map(_tool_call, turn.tool_calls))
            if turn.reasoning:
                # Templates know it by any of these names, and each decides for itself which turns keep it.
                message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
                if turn.content and self._reads_reasoning_from_parts:
                    message["content"] = _with_thinking_part(turn.reasoning, turn.content)
                elif message is not messages[-1] and self._reads_reasoning_from_tags:
                    message["content"] = f"<think>{turn.reasoning}</think>{turn.content}"
        return messages

    @cached_property
    def _roles_in_parts(self) -> set[Role]:
        """The roles whose content the template reads only from a list of parts, as some for vision models do."""
        roles: set[Role] = set()
        chats: dict[Role, list[Role]] = {
            "user": ["user"],
            "assistant": ["user", "assistant", "user"],
            "system": ["system", "user"],
        }

        def is_read(role: Role, in_parts: set[Role]) -> bool:
            chat = [_message(one, ANSWER if one == role else QUESTION, one in in_parts) for one in chats[role]]
            return _is_written_out(ANSWER, self._try(chat))

        for role in chats:
            if not is_read(role, roles) and is_read(role, roles | {role}):
                roles.add(role)
        return roles

    @cached_property
    def _reads_reasoning_from_parts(self) -> bool:
        as_a_part = self._keeps_thought(content=_with_thinking_part(_THOUGHT, ANSWER))
        return as_a_part and not self._keeps_thought(content=ANSWER, reasoning=_THOUGHT)

    @cached_property
    def _reads_reasoning_from_tags(self) -> bool:
        """Whether the template looks for think tags in an earlier answer, and keeps what is between them."""
        if "assistant" in self._roles_in_parts or not _SPLITS_AT_THINK_TAG.search(self.source):
            return False
        in_tags = self._keeps_thought(content=f"<think>{_THOUGHT}</think>{ANSWER}")
        return in_tags and not self._keeps_thought(content=ANSWER, reasoning=_THOUGHT)

    def _keeps_thought(self, **answer: Any) -> bool:
        question = _message("user", QUESTION, "user" in self._roles_in_parts)
        return _is_written_out(_THOUGHT, self._try([question, {"role": "assistant", **answer}, question]))

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(self._apply(messages, tokenize=False, **options))
        except Exception:  # A template is a program, and can raise anything.
            return ""

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(messages, chat_template=self.source, **self.arguments | options)


def _ending(turns: list[Turn], for_reply: bool) -> dict[str, Any]:
    """Return the options that start a new reply, or leave the assistant's last message open for it to go on."""
    if for_reply and turns[-1].role == "assistant":
        field = "content" if turns[-1].content else "reasoning_content"
        return {"add_generation_prompt": False, "continue_final_message": field}
    return {"add_generation_prompt": for_reply}


def _message(role: Role, text: str, in_parts: bool) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}}


def _with_thinking_part(reasoning: str, answer: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]


def _is_written_out(word: str, text: str) -> bool:
    """Whether `text` has the word itself, and not just Python's or JSON's spelling of a list of parts."""
    return word in text and not re.search(rf"""(text|thinking)['"]: ['"]{word}""", text)
