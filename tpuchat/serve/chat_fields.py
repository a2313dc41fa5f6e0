"""The fields of a chat completion request, and the turns, tools and template settings that they stand for."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tpuchat.config import templates
from tpuchat.errors import BadInput
from tpuchat.protocol.options import MAX_ALTERNATIVES, Templating, Thinking
from tpuchat.protocol.records import ToolCall, Turn
from tpuchat.serve.errors import ApiError, unsupported
from tpuchat.serve.fields import CommonFields
from tpuchat.text import one_line

_THINKING_BY_EFFORT: dict[str, Thinking] = {"none": "off", "low": "low", "medium": "medium", "high": "high"}


class Part(Struct):
    type: str
    text: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class Call(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    """Other fields are allowed, since clients send a response's message back with all that they have added to it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None

    def as_turn(self, place: str) -> Turn:
        """Convert this message to a Turn. `place` names it in errors, as in "messages[2]"."""
        for name in ("audio", "images", "function_call"):
            if getattr(self, name):
                raise unsupported(f"{place}.{name}", "A message can have text, reasoning and tool_calls.")
        has_something_else = self.tool_calls or self.reasoning_content or self.reasoning or self.refusal
        if self.content is None and not has_something_else:
            raise ApiError(f"{place} has no content.", f"{place}.content", code="missing_required_parameter")
        calls = enumerate(self.tool_calls or [])
        return Turn(
            role="system" if self.role == "developer" else self.role,
            content=self._text(place),
            reasoning=self.reasoning_content or self.reasoning or "",
            tool_calls=tuple(_tool_call(call, f"{place}.tool_calls[{number}]") for number, call in calls),
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
        )

    def _text(self, place: str) -> str:
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        for number, part in enumerate(self.content):
            if part.type != "text" or part.text is None:
                why = f"A part must have the type text, and a text. This one has the type {one_line(part.type, 40)}."
                raise unsupported(f"{place}.content[{number}]", why)
        return "\n".join(part.text or "" for part in self.content)


class Function(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(Struct, forbid_unknown_fields=True):
    type: Literal["function"]
    function: Function


class ChatFields(CommonFields, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] = 0
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    def turns(self) -> list[Turn]:
        turns = [message.as_turn(f"messages[{number}]") for number, message in enumerate(self.messages)]
        if turns[-1].tool_calls:
            raise ApiError("The last message has tool calls. Add a tool message with the result of each.", "messages")
        return turns

    @property
    def sets_templating(self) -> bool:
        return bool(self.reasoning_effort or self.chat_template_kwargs)

    def templating(self, server_defaults: Templating) -> Templating:
        """Return the template settings. Either field replaces both of the server's, which might contradict it."""
        if not self.sets_templating:
            return server_defaults
        try:
            arguments = templates.parse_arguments(self.chat_template_kwargs)
        except BadInput as error:
            raise ApiError(error.problem.cause, "chat_template_kwargs", code="invalid_value") from error
        thinking = _THINKING_BY_EFFORT.get(self.reasoning_effort or "")
        return replace(server_defaults, thinking=thinking, template_args=arguments)

    def tools_json(self) -> str | None:
        """Return the tools that the model is to see, as JSON. Many templates need a description and parameters."""
        if self.tool_choice == "none" or not self.tools:
            return None
        functions = (tool.function for tool in self.tools)
        shown = (
            {"name": one.name, "description": one.description or "", "parameters": one.schema} for one in functions
        )
        return json.dumps([{"type": "function", "function": function} for function in shown])

    def required_functions(self) -> list[Function]:
        """Return the functions of which the reply must call one. It is empty if the model may choose to call none."""
        functions = [tool.function for tool in self.tools]
        if self.tool_choice == "auto":
            for number, function in enumerate(functions):
                if function.strict:
                    why = "Arguments are constrained to their schema only when tool_choice is required or names a tool."
                    raise unsupported(f"tools[{number}].function.strict", why)
        if self.tool_choice in ("auto", "none"):
            return []
        if isinstance(self.tool_choice, Tool):
            functions = [one for one in functions if one.name == self.tool_choice.function.name]
        if not functions:
            raise ApiError("tool_choice asks for a tool that is not in tools.", "tool_choice", code="invalid_value")
        return functions


def _tool_call(call: Call, place: str) -> ToolCall:
    arguments = call.function.arguments
    try:
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        param = f"{place}.function.arguments"
        raise ApiError(f"{param} is not a JSON object: {error}.", param, code="invalid_value") from error
    return ToolCall(call.id or ToolCall.new_id(), call.function.name, json.dumps(arguments))
