"""Offers tools to a chat template, and finds out how its model writes a call.

Few tokenizers have a `response_template` that describes their calls. For the others, the chat template writes an
example call, and the known format that reads that call back correctly is the model's.
"""

import json
from dataclasses import dataclass
from typing import Any

from tpuchat.engine.text.jinja_template import QUESTION, ChatTemplate
from tpuchat.errors import BadInput
from tpuchat.protocol.records import ToolCall, Turn

FIELD = "tool_calls"  # The name of the calls in a response template.
_NAME = r"(?P<name>[\w.-]+)"
_NAME_IN_OPENING = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME_IN_BODY = {"type": "function", "function": "{content}"}
_EACH_OF_A_LIST = {
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    "transform_each": True,
}

# Each is the `tool_calls` field of a response template, in the language of transformers' response parser.
KNOWN_FORMATS: dict[str, dict[str, Any]] = {
    "Hermes, Qwen 2.5 and Qwen 3": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": _NAME_IN_BODY,
    },
    "Qwen 3.5, Qwen3-Coder and Nemotron 3": {
        "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAME_IN_OPENING,
    },
    "GLM 4.5": {
        "open_pattern": rf"<tool_call>{_NAME}",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        "transform": _NAME_IN_OPENING,
    },
    "Gemma 4": {
        "open_pattern": rf"<\|tool_call>call:{_NAME}",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAME_IN_OPENING,
    },
    "gpt-oss": {
        "open_pattern": rf"(<\|start\|>assistant)?(<\|channel\|>\w+)? ?to=functions\.{_NAME}[^{{]*?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": _NAME_IN_OPENING,
    },
    "Llama 3.1": {  # A call has no marker. It is the whole reply.
        "open_pattern": rf'^\s*(<\|python_tag\|>)?\{{\s*("type": "function",\s*)?"name": "{_NAME}",\s*"parameters":',
        "close_pattern": r"\}\s*(<\|eo[tm]_id\|>|\Z)",
        "content": "json",
        "transform": _NAME_IN_OPENING,
    },
    "Mistral Small 3.2": {
        "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
        "content": "json",
        "transform": _NAME_IN_OPENING,
    },
    "Mistral Nemo": {"open": "[TOOL_CALLS]", "close": "</s>", "content": "json", **_EACH_OF_A_LIST},
    "LFM 2.5": {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
        **_EACH_OF_A_LIST,
    },
}

_EXAMPLE_CALL = ToolCall("example01", "look_up_70414105", '{"count": 2, "word": "river"}')
_EXAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _EXAMPLE_CALL.name,
        "description": "Looks up a word.",
        "parameters": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "description": "How many meanings to give."},
                "word": {"type": "string", "description": "The word."},
            },
            "required": ["count", "word"],
        },
    },
}


@dataclass(frozen=True)
class ToolCallFormat:
    """How to read the calls in a reply."""

    tools: str  # As JSON. The parser takes the types of a call's arguments from them.
    field: dict[str, Any] | None  # One of KNOWN_FORMATS, or None if the tokenizer's response template has its own.


def add_tools_to(template: ChatTemplate, tools: str) -> None:
    """Have the template show these tools to the model. Raise BadInput if it would leave them out."""
    if _EXAMPLE_CALL.name not in template.probe([Turn("user", QUESTION)], tools=[_EXAMPLE_TOOL]):
        fix = "Use a model that was trained to call them, or give a template for them with --chat-template FILE."
        raise BadInput(f"{template.name} has no place for tools.", fix, about="tools")
    template.arguments["tools"] = json.loads(tools)


def format_of(template: ChatTemplate, tokenizer: Any, tools: str) -> ToolCallFormat:
    """Return the format of this model's calls. Raise BadInput if it is not known, since calls would pass for text."""
    if FIELD in (getattr(tokenizer, "response_template", None) or {}).get("fields", {}):
        return ToolCallFormat(tools, None)
    written = _example_as_written(template)
    for field in KNOWN_FORMATS.values():
        if _reads_the_example(field, written, tokenizer):
            return ToolCallFormat(tools, field)
    fix = "Describe them in a response_template in tokenizer_config.json, or require a call with tool_choice."
    raise BadInput(f"{template.name} writes tool calls in no format that tpuchat knows.", fix, about="tools")


def response_template(field: dict[str, Any]) -> dict[str, Any]:
    """Return a response template for an answer that has calls in one of the known formats, and no reasoning."""
    return {"start_anchor_pattern": "^", "fields": {FIELD: field | {"repeats": True}, "content": {}}}


def names_and_arguments(parsed: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the calls in what the parser made of one region. Raise ValueError if it holds anything else."""
    match parsed:
        case list():
            return [call for item in parsed for call in names_and_arguments(item)]
        case {"function": function}:
            return names_and_arguments(function)
        case {"name": str(name), "arguments": dict(arguments)}:
            return [(name, arguments)]
        case {"name": str(name), "arguments": str(text)}:
            return names_and_arguments({"name": name, "arguments": json.loads(text)})
        case {"name": str(name), **rest} if not rest:
            return [(name, {})]
    raise ValueError("A tool call needs a name and an object of arguments.")


def _example_as_written(template: ChatTemplate) -> str:
    """Return the text that the model would write after the prompt, to make the example call."""
    question, answer = Turn("user", QUESTION), Turn("assistant", "", tool_calls=(_EXAMPLE_CALL,))
    prompt = template.probe([question], tools=[_EXAMPLE_TOOL])
    whole = template.probe([question, answer], for_reply=False, tools=[_EXAMPLE_TOOL])
    return whole.removeprefix(prompt) if whole.startswith(prompt) else whole.partition(QUESTION)[2]


def _reads_the_example(field: dict[str, Any], written: str, tokenizer: Any) -> bool:
    parser = tokenizer.get_response_parser(response_template(field), prefix="", tools=[_EXAMPLE_TOOL])
    try:
        parser.feed(written)
        calls = names_and_arguments(parser.finalize()[0].get(FIELD, []))
    except (ValueError, KeyError, TypeError):
        return False
    return calls == [(_EXAMPLE_CALL.name, json.loads(_EXAMPLE_CALL.arguments))]
