"""The `openai` package and plain HTTP against `tpuchat serve`, with a scripted model."""

import http.client
import json
from typing import Literal
from urllib.parse import urlsplit

import openai
import pydantic
import pytest

from tests.support import scripted_model
from tests.support.endpoints import KEY
from tests.support.scripted_model import ANSWER, THOUGHT
from tpuchat.serve.routes import MAX_BODY_BYTES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
QUESTION = [{"role": "user", "content": "How is Paris?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}
STRICT_WEATHER = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
SAMPLED_REQUEST = {"model": "default", "prompt": "abc", "temperature": 1, "max_tokens": 12, "logit_bias": {}}


def send(server, path, body=None, method="POST", headers=None):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, data, {"Authorization": f"Bearer {KEY}"} | (headers or {}))
    with connection.getresponse() as response:
        result = response.status, json.load(response)
    connection.close()
    return result


def chat(server, streams, messages=QUESTION, **fields):
    completions = server.client.chat.completions
    if not streams:
        return completions.create(model=server.model, messages=messages, **fields)
    with completions.stream(model=server.model, messages=messages, **fields) as stream:
        return stream.until_done().current_completion_snapshot


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_call_makes_its_round_trip(scripted, streams):
    [first] = chat(scripted, streams, tools=[WEATHER]).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    assert first.message.reasoning_content == THOUGHT

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}
    second = chat(scripted, streams, [*QUESTION, first.message.model_dump(), result], tools=[WEATHER])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")


def test_the_template_gets_the_tools_the_call_and_its_result(scripted):
    def conversation(arguments):
        call = {"function": {"name": "get_weather", "arguments": arguments}}
        return [
            *QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Sun"},
        ]

    response = chat(scripted, False, conversation('{"city":"Paris"}'), tools=[WEATHER])
    shown = {"type": "function", "function": {"name": "get_weather", "description": "", "parameters": PARAMETERS}}
    options = {"tools": [shown], "add_generation_prompt": True, "return_dict": False}
    expected = scripted_model.tokenizer().apply_chat_template(conversation({"city": "Paris"}), **options)
    assert response.usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("parallel", "calls"), [(True, 2), (False, 1)])
def test_without_parallel_calls_only_the_first_comes_back(scripted, streams, parallel, calls):
    end, again = scripted_model.tokenizer().convert_tokens_to_ids(["<|im_end|>", "<tool_call>"])
    fields = {"logit_bias": {end: -100, again: 10}, "max_tokens": 11, "parallel_tool_calls": parallel}
    request = {"model": "default", "messages": QUESTION, "tools": [WEATHER], "stream": streams} | fields
    response = scripted.client.chat.completions.create(**request)
    parts = [chunk.choices[0].delta for chunk in response] if streams else [response.choices[0].message]
    assert sum(len(part.tool_calls or []) for part in parts) == calls


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Forecast"}}])
def test_a_required_call_is_held_to_its_parameters(scripted, streams, choice):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo"]

    class Forecast(pydantic.BaseModel):
        place: Place  # This gives the schema a $ref.

    tools = [openai.pydantic_function_tool(Forecast), *([] if choice == "required" else [WEATHER])]
    [found] = chat(scripted, streams, tools=tools, tool_choice=choice).choices
    [call] = found.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("Forecast", {"place": {"city": "Oslo"}})
    assert (found.finish_reason, found.message.content or None) == ("tool_calls", None)


def test_a_call_that_is_cut_short_is_no_call(scripted):
    response = chat(scripted, False, tools=[WEATHER], max_tokens=6)
    assert (response.choices[0].message.tool_calls, response.choices[0].finish_reason) == (None, "length")
    assert "inside a tool call" in response.notices[0]


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({}, THOUGHT),
        ({"reasoning_effort": "high"}, THOUGHT),
        ({"reasoning_effort": "none"}, None),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, None),
    ],
)
def test_a_schema_leaves_the_reasoning_free(scripted, fields, reasoning):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["rain", "snow"]}}}
    message = chat(scripted, False, response_format=shape, **fields).choices[0].message
    assert json.loads(message.content) in ("rain", "snow")
    assert getattr(message, "reasoning_content", None) == reasoning


def test_n_choices_differ_and_a_seed_repeats_them_streamed_or_not(scripted):
    request = SAMPLED_REQUEST | {"prompt": ["abc", "de"], "n": 2, "seed": -5, "echo": True, "logprobs": 3}
    whole = scripted.client.completions.create(**request)
    assert len({choice.text for choice in whole.choices}) == 4
    assert whole.usage.prompt_tokens == 5

    chunks = [chunk.choices[0] for chunk in scripted.client.completions.create(**request, stream=True)]
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [chunk.finish_reason for chunk in own if chunk.finish_reason] == [choice.finish_reason]
        for name in ("tokens", "token_logprobs", "text_offset", "top_logprobs"):
            assert [item for chunk in own for item in getattr(chunk.logprobs, name)] == getattr(choice.logprobs, name)


def test_text_and_its_ids_are_the_same_prompt_and_offsets_count_characters(scripted):
    text = "né <told>"
    ids = scripted_model.tokenizer().encode(text)
    request = {"model": "default", "echo": True, "logprobs": 0, "max_tokens": 1}
    [of_text], [of_ids] = (scripted.client.completions.create(**request, prompt=one).choices for one in (text, ids))
    assert of_text == of_ids
    assert of_text.text == text + ANSWER
    assert of_text.logprobs.tokens == ["n", r"bytes:\xc3", r"bytes:\xa9", " ", "<told>", ANSWER]
    assert of_text.logprobs.text_offset == [0, 1, 2, 2, 3, 9]
    [only_scored] = scripted.client.completions.create(**request | {"max_tokens": 0}, prompt=text).choices
    assert (only_scored.text, only_scored.logprobs.token_logprobs) == (text, of_text.logprobs.token_logprobs[:-1])


def test_stop_bias_and_penalties_change_the_reply(scripted):
    def text(**fields):
        return scripted.client.completions.create(**SAMPLED_REQUEST | {"temperature": 0} | fields).choices[0].text

    a, b = (str(id) for id in scripted_model.tokenizer().encode("ab"))
    assert text(prompt="<told>", stop="sun") == "It is "
    assert text(logit_bias={a: 20, b: 19}, max_tokens=3) == "aaa"
    assert text(logit_bias={a: 20, b: 19}, max_tokens=3, presence_penalty=2) == "aba"
    assert text(logit_bias={a: 20, b: 17}, extra_body={"max_completion_tokens": 3}, frequency_penalty=2) == "aab"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"presence_penalty": 3}, "presence_penalty"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"100000": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"enable_thinkng": False}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"tools": [STRICT_WEATHER]}, "tools[0].function.strict"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHAT, {"tools": [WEATHER], "response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        (CHAT, {"messages": [*QUESTION, {"role": "assistant", "contnet": "x"}, *QUESTION]}, "messages[1].content"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "input_schema": {}}}]}, "tools[0].function"),
        (CHAT, {"stream_options": {"include_usgae": True}}, "stream_options"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [1, -2]}, "prompt"),
        (TEXT, {"prompt": [[1], [100000]]}, "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_any_stream(scripted, path, fields, param):
    prompt = {"messages": QUESTION} if path == CHAT else {"prompt": "a"}
    status, body = send(scripted, path, prompt | {"stream": True} | fields)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)


def test_a_prompt_that_is_too_long_is_refused_and_not_trimmed(scripted):
    messages = [*QUESTION, {"role": "assistant", "content": "x" * 1000}, *QUESTION]
    for path, param, value in ((CHAT, "messages", messages), (TEXT, "prompt", ["fits", "x" * 1024])):
        status, body = send(scripted, path, {param: value, "stream": True})
        assert (status, body["error"]["param"], body["error"]["code"]) == (400, param, "context_length_exceeded")


def test_fields_that_ask_for_nothing_are_accepted(scripted):
    fields = {"user": "me", "store": False, "best_of": 1, "suffix": None, "stop": [], "top_k": -1, "top_p": 0}
    status, body = send(scripted, TEXT, {"prompt": "<told>"} | fields)
    assert (status, body["choices"][0]["text"]) == (200, ANSWER)
    assert send(scripted, TEXT, {"prompt": "<told>", "top_p": 1, "top_k": 0})[1]["notices"] == []


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"path": "/v1/models", "method": "GET", "headers": {"Authorization": "Bearer wröng"}}, 401),
        ({"path": CHAT, "body": {"messages": QUESTION}, "headers": {"Authorization": ""}}, 401),
        ({"path": CHAT, "body": {"messages": QUESTION, "model": "gpt-4"}}, 404),
        ({"path": "/v1/embeddings", "body": {}}, 404),
        ({"path": CHAT, "method": "GET"}, 405),
        ({"path": CHAT, "body": b"{oops"}, 400),
        ({"path": CHAT, "body": b'{"a": "\xff"}'}, 400),
        ({"path": CHAT, "body": b'{"a":' + b"[" * 100_000}, 400),
        ({"path": CHAT, "headers": {"Content-Length": str(MAX_BODY_BYTES + 1)}}, 413),  # The body never comes.
        ({"path": CHAT, "body": iter([b" " * MAX_BODY_BYTES, b"{}"])}, 413),
    ],
)
def test_other_errors_have_openais_format(scripted, request_, status):
    found, body = send(scripted, **request_)
    assert (found, set(body["error"])) == (status, {"message", "type", "param", "code"})


def test_models_and_health(scripted):
    [card] = scripted.client.models.list()
    assert (card.id, card.max_model_len) == (scripted.model, 1024)
    assert scripted.client.models.retrieve(scripted.model) == card
    assert send(scripted, "/health", method="GET", headers={"Authorization": ""}) == (200, {"status": "ok"})
