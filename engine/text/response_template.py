"""Splits a reply with transformers' response parser, as a response template describes it."""

import json
from typing import Any

from tpuchat.engine.text import tool_calls
from tpuchat.engine.text.reasoning import Paragraphs, Parts, Splitter
from tpuchat.protocol.records import ToolCall

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ANSWER_FIELD = "content"
_OUTSIDE = "text outside its fields"  # The name of a field that we add, since the parser would discard that text.


class TemplateSplitter(Splitter):
    """Streams the answer and the reasoning that `parse_response` gives. Any other field is shown in a notice."""

    def __init__(
        self, tokenizer: Any, template: dict[str, Any], prompt: str, prefill: str = "", tools: str | None = None
    ) -> None:
        """Tool calls are collected only if `tools` is given."""
        # A reply can be cut short anywhere, so no field is required.
        self._fields = {name: field | {"optional": True} for name, field in template["fields"].items()}
        if all(field.keys() & {"open", "open_pattern"} for field in self._fields.values()):
            self._fields[_OUTSIDE] = {}
        self._prompt = prompt
        self._reasoning, self._answer = Paragraphs(), Paragraphs()
        self._parts = dict.fromkeys(_REASONING_FIELDS, self._reasoning) | {_ANSWER_FIELD: self._answer}
        self._unparsed = ""  # The text so far of a field that has no value until it closes.
        self._other_fields: list[tuple[str, str]] = []
        self._has_failed = False
        self._collects_calls = tools is not None
        self._calls: list[ToolCall] = []
        # The parser would hold back a prefill's last space, and then give it out as the reply's.
        prefix = prompt.rstrip() if prefill else prompt
        options = {"prefix": prefix, "tools": json.loads(tools) if tools else None}
        self._parser = tokenizer.get_response_parser(template | {"fields": self._fields}, **options)
        self._handle(self._parser.initial_events)
        self._reasoning.forget()
        self._answer.forget()
        self._other_fields.clear()
        self._calls.clear()

    def feed(self, text: str, last: bool = False) -> Parts:
        if not self._has_failed:
            try:
                self._handle(self._parser.feed(text))
                text = ""
                if last:
                    self._handle(self._parser.finalize()[1])
            except (ValueError, KeyError, TypeError):  # Such as a tool call that is not valid JSON.
                self._has_failed, text = True, self._unparsed + text
                self._answer.end_block()
        if self._has_failed:
            self._answer.add(text, strip_end=False)
        return Parts(self._reasoning.take(), self._answer.take())

    def notices(self) -> list[str]:
        failure = "The reply does not fit the model's format for replies, so the rest is shown as it was written."
        others = [f"The reply also has {name}: {value}" for name, value in self._other_fields]
        return [*others, failure] if self._has_failed else others

    def tool_calls(self) -> list[ToolCall]:
        return self._calls

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] == "region_chunk":
                self._add(event["field"], event["text"])
            elif event["type"] == "region_close":
                self._close(event["field"], event["value"])

    def _add(self, name: str, text: str) -> None:
        if not self._streams(name):
            self._unparsed += text
        elif self._fields[name].get("content_args", {}).get("strip", True):
            self._parts[name].add(text)
        else:
            self._parts[name].add_verbatim(text)

    def _close(self, name: str, value: Any) -> None:
        if name == tool_calls.FIELD and self._collects_calls:
            for tool, arguments in tool_calls.names_and_arguments(value):
                self._calls.append(ToolCall(ToolCall.new_id(), tool, json.dumps(arguments, ensure_ascii=False)))
            value = ""  # A call is not shown as text.
        self._unparsed = ""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if part := self._parts.get(name):
            if not self._streams(name):
                part.add(text)
            part.end_block()
        elif text and not (name == _OUTSIDE and self._prompt.rstrip().endswith(text)):  # That only repeats the role.
            self._other_fields.append((name, text))

    def _streams(self, name: str) -> bool:
        """Whether this field is shown, and its value is simply its text."""
        field = self._fields[name]
        return name in self._parts and field.get("content", "text") == "text" and "transform" not in field


class ToolCallSplitter(Splitter):
    """Takes tool calls in a known format out of the answer that another splitter gives."""

    def __init__(self, reasoning_splitter: Splitter, tokenizer: Any, field: dict[str, Any], tools: str) -> None:
        self._reasoning_splitter = reasoning_splitter
        self._call_splitter = TemplateSplitter(tokenizer, tool_calls.response_template(field), prompt="", tools=tools)

    def feed(self, text: str, last: bool = False) -> Parts:
        reasoning, answer = self._reasoning_splitter.feed(text, last)
        return Parts(reasoning, self._call_splitter.feed(answer, last).answer)

    def notices(self) -> list[str]:
        return self._reasoning_splitter.notices() + self._call_splitter.notices()

    def tool_calls(self) -> list[ToolCall]:
        return self._call_splitter.tool_calls()
