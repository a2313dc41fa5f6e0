"""Tools on their way into a prompt, and calls on their way out of a reply, in each known format."""

import json

import pytest

from tests.support.driving import refusal
from tests.support.prompts import CHATML, HI, bytewise, prompt_for, reply_of
from tpuchat.engine.text.tool_calls import KNOWN_FORMATS
from tpuchat.protocol.records import ToolCall, Turn

PROPERTIES = {"code": {"type": "string"}, "times": {"type": "integer"}}
TOOLS = json.dumps([{"type": "function", "function": {"name": "run", "parameters": {"properties": PROPERTIES}}}])
ARGUMENTS = {"code": "  if x: {é}", "times": 2}
EACH = "{% for key, value in arguments.items() %}"
# How a template writes one call.
WRITERS = {
    "Hermes, Qwen 2.5 and Qwen 3": "<tool_call>\n{{ call.function | tojson }}\n</tool_call>",
    "Qwen 3.5, Qwen3-Coder and Nemotron 3": "<tool_call>\n<function={{ name }}>\n"
    + EACH
    + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "GLM 4.5": "<tool_call>{{ name }}\n"
    + EACH
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>",
    "Gemma 4": "<|tool_call>call:{{ name }}{{ '{' }}"
    + EACH
    + """{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{{ ',' if not loop.last }}"""
    + "{% endfor %}}<tool_call|>",
    "gpt-oss": "<|channel|>commentary to=functions.{{ name }} <|constrain|>json"
    + "<|message|>{{ arguments | tojson }}<|call|>",
    "Llama 3.1": '{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}<|eot_id|>',
    "Mistral Small 3.2": "[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ arguments | tojson }}"
    + "{{ '</s>' if loop.last }}",
    "Mistral Nemo": "[TOOL_CALLS][{{ call.function | tojson }}]</s>",
    "LFM 2.5": "<|tool_call_start|>[{{ name }}("
    + EACH
    + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})]<|tool_call_end|>",
}
HERMES = WRITERS["Hermes, Qwen 2.5 and Qwen 3"]


def calls_written(writer):
    names = "{% set name = call.function.name %}{% set arguments = call.function.arguments %}"
    return "{% for call in m.tool_calls %}" + names + writer + "{% endfor %}"


def tokenizer_with(writer, **options):
    template = "{{ tools | tojson }}" + CHATML.replace("<|im_end|>", calls_written(writer) + "<|im_end|>")
    return bytewise(template, ["<|eot_id|>", "<|call|>", "</s>"], **{"eos_token": "<|im_end|>"} | options)


def as_the_model_writes(writer, count):
    call = {"id": "a1b2c3d4e", "function": {"name": "run", "arguments": ARGUMENTS}}
    template = "{% set m = messages[0] %}" + calls_written(writer)
    return bytewise(template).apply_chat_template([{"role": "assistant", "tool_calls": [call] * count}], tokenize=False)


def calls_in(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize("family", KNOWN_FORMATS)
def test_a_models_calls_are_read_as_its_template_writes_them(family):
    count, text = (1, "") if family == "Llama 3.1" else (2, "Let me see.")
    written = f"<think>hm</think>{text}\n" + as_the_model_writes(WRITERS[family], count)
    for eos in ("<|eot_id|>", "<|call|>", "</s>"):  # These end the turn, so the parser never sees them.
        written = written.removesuffix(eos)
    reply = reply_of(tokenizer_with(WRITERS[family]), written + "<|im_end|>", request={"tools_json": TOOLS})
    assert (reply.reasoning, reply.text, reply.notices) == ("hm", text, [])
    assert calls_in(reply) == [("run", ARGUMENTS)] * count
    assert len({call.id for call in reply.tool_calls}) == count


@pytest.mark.parametrize("family", KNOWN_FORMATS)
@pytest.mark.parametrize("text", ["Plain words, and <b>a tag</b>.", '{"name": "Ada", "born": 1815}'])
def test_an_answer_with_no_call_stays_as_it_is(family, text):
    reply = reply_of(tokenizer_with(WRITERS[family]), text + "<|im_end|>", request={"tools_json": TOOLS})
    assert (reply.text, reply.tool_calls, reply.notices) == (text, [], [])


def test_the_tokenizers_own_response_template_comes_first():
    field = {"open_pattern": r"@(?P<name>\w+)\(", "close": ")", "content": "json", "repeats": True}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    described = {"start_anchor": "assistant\n", "fields": {"tool_calls": field, "content": {}}}
    tokenizer = tokenizer_with("@{{ name }}({{ arguments | tojson }})", response_template=described)
    reply = reply_of(tokenizer, 'Well. @run({"times": 3})<|im_end|>', request={"tools_json": TOOLS})
    assert (reply.text, calls_in(reply)) == ("Well.", [("run", {"times": 3})])


@pytest.mark.parametrize("body", ['{"name": "run", oops', '{"tool": "run"}', '{"name": "run", "arguments": [1]}'])
def test_a_malformed_call_is_shown_as_text_with_a_notice(body):
    reply = reply_of(tokenizer_with(HERMES), f"<tool_call>{body}</tool_call><|im_end|>", request={"tools_json": TOOLS})
    assert reply.tool_calls == []
    assert body in reply.text
    assert "does not fit" in reply.notices[0]


def test_a_template_that_would_lose_tools_or_calls_or_results_is_refused():
    called = [*HI, Turn("assistant", "", tool_calls=(ToolCall("a", "run", "{}"),)), Turn("tool", "4", tool_call_id="a")]
    assert "no place for tools" in refusal(prompt_for, bytewise(), request={"tools_json": TOOLS})
    assert "no format" in refusal(prompt_for, tokenizer_with("@{{ name }}"), request={"tools_json": TOOLS})
    assert "a tool call" in refusal(prompt_for, bytewise(), called)
    tokenizer = tokenizer_with(HERMES)
    assert (
        '{"name": "run", "arguments": {}}\n</tool_call><|im_end|>\n<|im_start|>tool\n4'
        in prompt_for(tokenizer, called).text
    )
    tokenizer.chat_template = tokenizer.chat_template.replace("in messages", "in messages if m.role != 'tool'")
    assert "a tool's result" in refusal(prompt_for, tokenizer, called)
