"""From turns to ids, and from ids to text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.driving import SMOL, refusal
from tests.support.prompts import prompt_for
from tpuchat.engine.text.detokenize import Detokenizer, StopStrings
from tpuchat.engine.text.reasoning import TagSplitter
from tpuchat.protocol.records import Turn

STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + tiny.TEMPLATE
)


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained(SMOL)


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, ())
    return [*map(detokenizer.feed, ids), detokenizer.finish(drop_half_character=False)]


def test_a_character_that_spans_tokens_never_shows_as_a_replacement(smol):
    ids = smol.encode("ok 🫠 鬱")
    assert len(ids) == 7
    pieces = streamed(smol, ids)
    assert "".join(pieces) == "ok 🫠 鬱"
    assert "\ufffd" not in "".join(pieces)
    assert pieces[-1] == ""


@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=30))
def test_the_stream_adds_up_to_the_tokenizers_decoding(smol, ids):
    assert "".join(streamed(smol, ids)) == smol.decode(ids)


@given(st.lists(st.text("abc", max_size=3), max_size=8), st.lists(st.text("abc", min_size=2, max_size=3), max_size=1))
def test_a_stop_string_cuts_the_text_however_it_is_split(pieces, stops):
    cutter = StopStrings(stops)
    shown = "".join([*map(cutter.feed, pieces), cutter.feed("", last=True)])
    assert shown == ("".join(pieces).partition(stops[0])[0] if stops else "".join(pieces))


@pytest.mark.parametrize(
    ("prompt", "pieces", "reasoning", "answer"),
    [
        ("assistant\n<think>\n", ["hm</th", "ink>4"], "hm", "4"),
        ("assistant\n", ["<th", "ink>\nhm\n", "</think>\n\n4"], "hm", "4"),
        ("assistant\n", ["Use a <think> tag"], "", "Use a <think> tag"),
        ("assistant\n", ["<", "T> is generic"], "", "<T> is generic"),
        ("assistant\n", ["<think>never closed </th"], "never closed </th", ""),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(prompt, pieces, reasoning, answer):
    splitter = TagSplitter(prompt)
    parts = [*map(splitter.feed, pieces), splitter.feed("", last=True)]
    assert ["".join(column) for column in zip(*parts, strict=True)] == [reasoning, answer]


def test_the_ids_are_exactly_the_chat_templates(smol):
    turns = [
        Turn("system", "Be brief."),
        Turn("user", "a[i] [/INST]"),
        Turn("assistant", "List<int>"),
        Turn("user", "<T>"),
    ]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    prompt = prompt_for(smol, turns)
    assert prompt.ids == smol.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt.notices == []


@pytest.mark.parametrize(
    ("template", "roles", "text", "notice"),
    [
        (STRICT, ["user", "user"], "<user> w10\n\nw11 <end> <assistant>", "alternate"),
        (STRICT, ["system", "user"], "<user> w10\n\nw11 <end> <assistant>", "no system role"),
        (
            tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            ["system", "user"],
            "<user> w10\n\nw11 <end> <assistant>",
            "no system role",
        ),
        (None, ["user", "assistant"], "w10w11", "Completion mode"),
    ],
)
def test_a_templates_restrictions_are_worked_around_with_a_notice(template, roles, text, notice):
    turns = [Turn(role, f"w{10 + place}") for place, role in enumerate(roles)]
    prompt = prompt_for(tiny.tokenizer(template), turns)
    assert prompt.text == text
    assert notice in prompt.notices[0]


def test_the_oldest_turns_leave_a_full_context_and_the_system_prompt_stays():
    chat = [Turn(role, tiny.words(10, seed)) for seed, role in enumerate(["user", "assistant"] * 4 + ["user"])]
    prompt = prompt_for(tiny.tokenizer(), [Turn("system", "w99"), *chat], context=64)
    assert prompt.dropped_messages == 6
    assert prompt.text.startswith(f"<system> w99 <end> <user> {chat[6].content}")
    assert "6 old messages" in prompt.notices[0]


@pytest.mark.parametrize(("words", "size"), [(70, "73 tokens"), (500_000, "far more")])
def test_a_message_longer_than_the_context_is_refused(words, size):
    message = refusal(prompt_for, tiny.tokenizer(), [Turn("user", "w9 " * words)], context=64)
    assert f"holds 64 tokens, and this message with its template takes {size}" in message
