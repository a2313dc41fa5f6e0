"""The chats that other tools save."""

import json

import pytest

from tests.config.test_config import however_saved
from tests.support.driving import refusal
from tpuchat.config.transcripts import read_turns
from tpuchat.protocol.records import Turn

HI, YO = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "它很好用"}
SYSTEM = {"role": "system", "content": "Be brief."}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def lines(*values):
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "chat").write_text(content if isinstance(content, str) else json.dumps(content))
        return read_turns(tmp_path / "chat")

    return read


@however_saved
@pytest.mark.parametrize(
    "text",
    [
        json.dumps([HI, YO], indent=2),
        lines(HI, YO).replace("\n", "\n\n"),
        lines({"settings": {"model_id": "team/big"}, "chat_history": [HI, YO]}),
        lines({"messages": [HI, YO | {"tool_calls": [], "reasoning": None}], "tools": "[]", "thinking": {"on": 1}}),
        lines([{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "它很好用"}]}]),
    ],
    ids=["JSON", "JSON Lines", "transformers chat", "empty extras", "ShareGPT"],
)
def test_each_tools_file_gives_the_same_turns(tmp_path, text, save):
    (tmp_path / "chat").write_bytes(save(text))
    assert read_turns(tmp_path / "chat") == [Turn(**HI), Turn(**YO)]


@pytest.mark.parametrize(
    ("system", "messages", "prompt"),
    [
        ("Be brief.", [HI], "Be brief."),
        (parts("One.", "Two."), [HI], "One.\n\nTwo."),
        ("Be brief.", [SYSTEM, HI], "Be brief."),
        ("Be kind.", [SYSTEM, HI], "Be kind.\n\nBe brief."),
    ],
)
def test_a_system_prompt_beside_the_messages_is_kept_once(read, system, messages, prompt):
    assert read({"system": system, "messages": messages}) == [Turn("system", prompt), Turn(**HI)]


def test_parts_are_separated_by_a_blank_line(read):
    assert read([HI | {"content": parts("One.", "Two.")}]) == [Turn("user", "One.\n\nTwo.")]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"content": "4", "reasoning_content": "2+2"}, "4"),
        ({"content": "4", "reasoning": "2+2"}, "4"),
        ({"content": "4", "thinking": "2+2"}, "4"),
        ({"content": "4", "reasoning": "2+2", "reasoning_content": "2+2"}, "4"),
        ({"content": "4", "reasoning_details": [{"type": "reasoning.text", "text": "2+2"}]}, "4"),
        ({"content": None, "reasoning_content": "2+2"}, ""),
        ({"content": [{"type": "thinking", "thinking": "2+2", "signature": "x"}, *parts("4")]}, "4"),
        ({"content": [{"type": "thinking", "thinking": parts("2+2")}, *parts("4")]}, "4"),
        ({"content": [{"type": "reasoning", "text": "2+2"}, *parts("4")]}, "4"),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(read, fields, text):
    assert read([YO | fields]) == [Turn("assistant", text, "2+2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ([], "holds no messages"),
        ('[{"role": "user", "content": "a"},', "not JSON at line 1"),
        ([HI | {"role": "robot"}], "has the role 'robot'"),
        ([HI | {"content": "\ud800"}], "half of a character"),
        ([YO | {"reasoning": "\ud800"}], "half of a character"),
        ([YO | {"tool_calls": [{"id": "1"}]}], "has tool_calls"),
        ([YO | {"content": None, "function_call": {"name": "f"}}], "has function_call"),
        ([HI | {"images": ["cat.png"]}], "has images"),
        ([HI | {"content": [*parts("a"), {"type": "image", "source": {}}]}], "of the type 'image'"),
        ([YO | {"content": [{"type": "redacted_thinking", "data": "x"}]}], "of the type 'redacted_thinking'"),
        ({"image": "cat.png", "conversations": [HI]}, "has image"),
        ({"reasoning": "2+2", "messages": [HI, YO]}, "reasoning outside its messages"),
        ([HI | {"reasoning": "2+2"}], "its role is user"),
        ([[HI], [HI, {"role": "user"}]], "Message 2 in chat 2 of"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(read, content, message):
    assert message in refusal(read, content)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"messages": [HI]}, lines({"messages": [HI, {"role": "user"}]}), "Message 2 in line 58 of"),
        ({"messages": [HI]}, lines({"text": "a"}), "no list of messages in line 58 of"),
        ({"messages": [HI]}, lines({"system": 7, "messages": [HI]}), "system prompt in line 58 of"),
        (HI, lines({"role": "user"}), "Message 57 in line 58 of"),
        (HI, '{"role": "user"', "begins on line 58"),
        (HI, "[" * 200_000, "on line 58 of"),
        (HI, "9" * 5000, "on line 58 of"),
    ],
    ids=["message", "no chat", "system", "bare message", "cut short", "deep", "long number"],
)
def test_a_fault_in_json_lines_is_reported_with_its_line(read, good, bad, message):
    assert message in refusal(read, f"\n{lines(*[good] * 56)}\n{bad}\n{lines(good)}")
