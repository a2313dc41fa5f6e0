"""Handles /v1/chat/completions."""

import json
from collections.abc import Iterator

from msgspec.structs import replace

from tpuchat.errors import BadInput
from tpuchat.protocol.records import Alternative, Reply, TokenLogprobs, ToolCall
from tpuchat.serve.chat_fields import ChatFields, Function
from tpuchat.serve.completion import Completion, Json, OnUpdate, finish_reason_of, token_text
from tpuchat.serve.errors import ApiError
from tpuchat.serve.served_model import ServedModel


class ChatCompletion(Completion):
    """One chat request.

    With a tool_choice of auto, the model writes calls in its own format, which the engine parses. If a call is
    required, the reply is instead constrained to a JSON schema of a name and arguments, and that JSON is the call.
    """

    FIELDS = ChatFields
    PROMPT_FIELD = "messages"
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: ChatFields, model: ServedModel) -> None:
        super().__init__(fields, model)
        if fields.token_limit == 0:
            param = "max_tokens" if fields.max_tokens == 0 else "max_completion_tokens"
            raise ApiError(f"{param} must be at least 1.", param, code="invalid_value")
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs", code="invalid_value")
        tools, required = fields.tools_json(), fields.required_functions()
        if tools and self.request.schema_json:
            message = "response_format cannot be used with tools. Send it in a later request, with tool_choice none."
            raise ApiError(message, "response_format", code="unsupported_value")
        if not (self.request.template_source or model.loaded.has_chat_template):
            message = "This model has no chat template. Use /v1/completions, or serve it with --chat-template FILE."
            raise ApiError(message, "messages", code="unsupported_value")
        self._call_is_required = bool(required)
        self._max_calls = None if fields.parallel_tool_calls else 1
        self.request = replace(
            self.request,
            turns=fields.turns(),
            templating=fields.templating(self.request.templating),
            strict_templating=fields.sets_templating,  # The server's own defaults get only a notice, as in `ask`.
            logprobs=fields.top_logprobs if fields.logprobs else None,
            tools_json=tools,
            schema_json=_schema_of_a_call(required) if required else self.request.schema_json,
        )

    @property
    def preview(self) -> str:
        return self.request.turns[-1].content

    async def generate(self, index: int, on_update: OnUpdate) -> None:
        try:
            await super().generate(index, lambda reply: on_update(self._with_calls_as_asked(reply)))
        except BadInput as error:
            if self._call_is_required and error.problem.about == "json_schema":  # It was built from the tools.
                raise BadInput.of(replace(error.problem, about="tools")) from error
            raise

    def choice(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = list(map(_call_as_json, reply.tool_calls))
        return self._choice(index, reply.logprobs, _finish_reason(reply), message=message)

    def choice_chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        if index not in self.cursors:
            yield self._choice(index, [], None, delta={"role": "assistant", "content": ""})
        new = self.cursors[index].advance(reply)
        numbered_calls = enumerate(new.tool_calls, len(reply.tool_calls) - len(new.tool_calls))
        parts = {
            "reasoning_content": new.reasoning,
            "content": new.text,
            "tool_calls": [{"index": number, **_call_as_json(call)} for number, call in numbered_calls],
        }
        if (delta := {name: part for name, part in parts.items() if part}) or new.logprobs:
            yield self._choice(index, new.logprobs, None, delta=delta)
        if reply.finish_reason:
            yield self._choice(index, [], _finish_reason(reply), delta={})

    def _with_calls_as_asked(self, reply: Reply) -> Reply:
        """Apply `parallel_tool_calls`, or turn the JSON of a required call into a ToolCall."""
        if not self._call_is_required:
            return replace(reply, tool_calls=reply.tool_calls[: self._max_calls])
        if reply.finish_reason == "eos" and (call := _call_in(reply.text)):
            return replace(reply, text="", tool_calls=[call])
        if reply.finish_reason is None:  # Hold the JSON back until it is complete.
            return replace(reply, text="")
        return reply  # The call was cut short, so what there is of it comes back as text.

    def _choice(self, index: int, tokens: list[TokenLogprobs], finish_reason: str | None, **body: Json) -> Json:
        content = [self._logprob(token) | {"top_logprobs": list(map(self._logprob, token.top))} for token in tokens]
        logprobs = {"content": content} if content else None
        return {"index": index, **body, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprob(self, token: TokenLogprobs | Alternative) -> Json:
        data = self.token_bytes[token.id]
        return {"token": token_text(data), "logprob": token.logprob, "bytes": list(data)}


def _schema_of_a_call(functions: list[Function]) -> str:
    """Return the schema of one call to any of these. The `$id` makes a `$ref` resolve within its own parameters."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                "arguments": {"$id": f"urn:tool:{number}", "type": "object"} | function.schema,
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, function in enumerate(functions)
    ]
    return json.dumps({"anyOf": calls})


def _call_in(text: str) -> ToolCall | None:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):  # The reply's parser may have moved a part of it into another field.
        return None
    return ToolCall(ToolCall.new_id(), call["name"], json.dumps(call["arguments"], ensure_ascii=False))


def _call_as_json(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish_reason(reply: Reply) -> str | None:
    reason = finish_reason_of(reply)
    return "tool_calls" if reason == "stop" and reply.tool_calls else reason
