"""Files of prompts."""

import json

import pytest

from tests.support.driving import refusal
from tpuchat.config.prompts import notices_of, parse_prompts, read_prompts
from tpuchat.protocol.records import Turn

HELLO = {"role": "user", "content": "Hello"}


def test_a_text_has_a_prompt_on_each_line_that_is_not_blank(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("{a} One \r\n\r\nTwo\u2028halves\r\n", "utf-16", newline="")
    assert [(one.place, one.text) for one in read_prompts(path)] == [
        ("line 1", "{a} One"),
        ("line 3", "Two\u2028halves"),
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hello", "completion": "Hi", "reasoning": "A greeting."},
        {"Prompt": [HELLO]},
        {"messages": [HELLO], "prompt": "Not this"},
        {"conversations": [{"from": "human", "value": "Hello"}]},
        [HELLO],
        "Hello",
    ],
)
@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "[{0},\n{0}]"])
def test_records_of_every_shape_give_the_same_prompt(record, layout):
    prompts = parse_prompts(layout.format(json.dumps(record)), "prompts.json")
    assert [prompt.turns for prompt in prompts] == [[Turn("user", "Hello")]] * 2
    assert not notices_of(prompts)


def test_a_record_keeps_its_system_prompt_and_loses_its_own_reply():
    records = [
        {"system": "Be brief.", "prompt": "Hello"},
        {"messages": [HELLO, {"role": "assistant", "content": "Hi"}]},
    ]
    prompts = parse_prompts("\n".join(map(json.dumps, records)), "the piped input")
    assert [[turn.content for turn in prompt.turns] for prompt in prompts] == [["Be brief.", "Hello"], ["Hello"]]
    assert notices_of(prompts) == ["The assistant's last message is left out of 1 chat."]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"question": "Why?"}', "There is no `prompt` or list of `messages` in line 3 of p. It has question."),
        ('{"prompt": 7}', "The prompt in line 3 of p has content that is not text."),
        ('{"prompt": " "}', "no message of the user's to answer in line 3 of p."),
        ('{"messages": []}', "no message of the user's to answer in line 3 of p."),
        ('{"prompt": "What is it?", "image": "cat.png"}', "line 3 of p has image"),
        ('{"prompt": "Hello"]', "p is not JSON at line 3"),
    ],
)
def test_a_bad_record_is_named_by_its_line(line, expected):
    assert expected in refusal(parse_prompts, f'{{"prompt": "Hello"}}\n\n{line}\n', "p")


def test_an_empty_file_and_a_table_are_refused():
    assert "p.txt is empty" in refusal(parse_prompts, " \n", "p.txt")
    assert "p.csv is a table" in refusal(parse_prompts, "id,prompt\n1,Hello\n", "p.csv")
