"""What reaches the prompt: the user's words, the reasoning, the thinking switch and other arguments."""

import pytest

from tests.support.driving import refusal
from tests.support.prompts import CHATML, HI, HISTORY, bytewise, prepared_for, prompt_for
from tpuchat.protocol.records import Turn

CHAT = [Turn("user", "Sum?"), Turn("assistant", "Four.", "two and two"), Turn("user", "Sure?")]
BOOLEAN = "{% if NAME is defined %}{{ 'ON' if NAME else 'OFF' }}{% endif %}"
EFFORT = "{{ reasoning_effort | default('medium') }}"
EFFORT_OR_NONE = (
    "{% set effort = reasoning_effort | default('none') %}"
    "{% if effort not in ['none', 'high'] %}{{ raise_exception('Unknown effort') }}{% endif %}{{ effort }}"
)


def with_content(expression):
    return bytewise(CHATML.replace("{{ m.content }}", expression))


@pytest.mark.parametrize(
    ("switch", "wanted", "ending", "applied", "notice"),
    [
        (BOOLEAN.replace("NAME", "enable_thinking"), None, "", None, ""),
        (BOOLEAN.replace("NAME", "enable_thinking"), "off", "OFF", "off", ""),
        (BOOLEAN.replace("NAME", "thinking"), "on", "ON", "on", ""),
        (BOOLEAN.replace("NAME", "use_reasoner"), "off", "OFF", "off", ""),
        (BOOLEAN.replace("NAME", "no_think"), "off", "ON", "off", ""),
        (BOOLEAN.replace("NAME", "enable_thinking"), "high", "ON", "on", "no thinking level high"),
        (BOOLEAN.replace("NAME", "thinking") + "{{ '!' if low_effort }}", "low", "ON!", "low", ""),
        (EFFORT, "high", "high", "high", ""),
        (EFFORT, "on", "medium", "on", ""),
        (EFFORT + "{# 'none' #}", "off", "low", "low", "cannot turn thinking off"),
        (EFFORT_OR_NONE, "off", "none", "off", ""),
        (EFFORT_OR_NONE, "low", "high", "on", "no thinking level low"),
        ("{{ thinking_budget | default(-1) }}", "off", "0", "off", ""),
        ("{{ thinking_budget | default(-1) }}", "medium", "2048", "medium", ""),
        ("{{ 'OFF' if thinking_mode == 'disabled' else 'ON' }}", "off", "OFF", "off", ""),
        ("{{ 'ON' if thinking_mode == 'thinking' else 'OFF' }}", "on", "ON", "on", ""),
        ("", "off", "", None, "no thinking switch"),
        ("{{ reasoning_hint }}", "on", "", None, "no thinking switch"),
        ("{{ 'kept' if keep_thinking and messages[1:] }}", "on", "", None, "no thinking switch"),
    ],
)
def test_thinking_sets_the_templates_own_switch_or_says_why_not(switch, wanted, ending, applied, notice):
    prepared = prepared_for(bytewise(CHATML + switch), thinking=wanted)[0]
    assert (prepared.prompt.text.partition("assistant\n")[2], prepared.thinking) == (ending, applied)
    assert [notice in one for one in prepared.notices] == ([True] if notice else [])


def test_a_switch_that_a_system_prompt_disables_gets_a_notice():
    tokenizer = bytewise("{{ 'Think.' if thinking and messages[0].role != 'system' }}" + CHATML)
    assert prompt_for(tokenizer, thinking="on").notices == []
    [notice] = prompt_for(tokenizer, [Turn("system", "Be brief."), *HI], thinking="on").notices
    assert "beside this system prompt" in notice


def test_arguments_reach_the_template_and_a_mistyped_one_gets_a_notice():
    tokenizer = bytewise("{{ persona.name }}{{ documents[0].text }}" + CHATML)
    arguments = {"persona": {"name": "Ada"}, "documents": [{"text": "!"}], "personna": 1}
    prompt = prompt_for(tokenizer, template_args=arguments)
    assert prompt.text.startswith("Ada!<|im_start|>")
    [notice] = prompt.notices
    assert ("no variable personna" in notice, "one is persona" in notice) == (True, True)
    assert "cannot be a template argument" in refusal(prompt_for, tokenizer, template_args={"tokenize": True})


def test_an_argument_outranks_thinking_and_completion_mode_ignores_both():
    tokenizer, settings = bytewise(CHATML + EFFORT), {"thinking": "low", "template_args": {"reasoning_effort": "max"}}
    prompt = prompt_for(tokenizer, **settings)
    assert (prompt.text.endswith("max"), "outranks" in prompt.notices[0]) == (True, True)
    assert "ignores thinking and template_args" in prompt_for(tokenizer, raw=True, **settings).notices[1]


@pytest.mark.parametrize(
    "expression", ["{% for part in m.content %}{{ part.text }}{% endfor %}", "{{ '' + m.content[0].text }}"]
)
def test_a_template_that_reads_only_parts_gets_parts(expression):
    turns = [Turn("system", "Be brief."), *CHAT]
    prompt = prompt_for(with_content(expression), turns)
    assert (prompt.text, prompt.notices) == (prompt_for(bytewise(), turns).text, [])


@pytest.mark.parametrize(
    "expression", ["{{ m.text }}", "{{ m.content[:10] }}", "{{ m.content if loop.last }}", "{{ m.content[-10:] }}"]
)
def test_a_template_that_loses_the_users_words_is_refused_even_if_they_occur_by_chance(expression):
    turns = [Turn("user", "user"), Turn("assistant", "Yes?"), Turn("user", "assistant")]
    assert "leaves a message of yours out" in refusal(prompt_for, with_content(expression), turns)


def test_a_template_that_escapes_the_users_words_is_not_refused():
    assert '"A \\"B\\""' in prompt_for(with_content("{{ m.content | upper | tojson }}"), [Turn("user", 'a "b"')]).text


def test_a_template_with_a_syntax_error_names_the_line():
    assert "not valid Jinja at line 2" in refusal(prompt_for, bytewise("Hello\n{% if %}"))


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("{{ m.reasoning_content }}|{{ m.content }}", "two and two|Four."),
        ("{{ m.thinking }}|{{ m.content }}", "two and two|Four."),
        ("{{ m.reasoning }}|{{ m.content }}", "two and two|Four."),
        (
            "{% if m.content is string %}{{ m.content }}{% else %}"
            "{% for part in m.content %}{{ part[part.type] }};{% endfor %}{% endif %}",
            "two and two;Four.;",
        ),
        ("{{ m.content.split('</think>') | join('|') }}", "<think>two and two|Four."),
        ("{{ m.content.split('</think>')[-1] }}", "Four."),
        ("{{ m.content }}", "Four."),
    ],
)
def test_reasoning_goes_back_where_the_template_wants_it(expression, shown):
    assert f"assistant\n{shown}<|im_end|>" in prompt_for(with_content(expression), CHAT).text


def test_a_last_message_of_the_assistant_is_left_open_as_transformers_does():
    tokenizer, messages = bytewise(), [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    prompt = prompt_for(tokenizer, [Turn(**message) for message in messages])
    assert prompt.ids == tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert prompt.stable_prefix_len == len(tokenizer.apply_chat_template(messages[:1])["input_ids"])


@pytest.mark.parametrize(
    ("start", "rest", "shown"),
    [
        (Turn("assistant", "Well,"), Turn("assistant", " four.", continues=True), "|Well, four."),
        (Turn("assistant", "<think>two"), Turn("assistant", "Four.", " and two", True), "two and two|Four."),
    ],
)
def test_a_continued_message_is_one_message_in_the_next_prompt(start, rest, shown):
    prompt = prompt_for(with_content("{{ m.reasoning }}|{{ m.content }}"), [*HI, start, rest, *HI])
    assert f"Hi<|im_end|>\n<|im_start|>assistant\n{shown}<|im_end|>\n<|im_start|>user" in prompt.text


def test_an_earlier_reply_that_was_stopped_while_reasoning_is_left_out():
    assert prompt_for(bytewise(HISTORY), [*HI, Turn("assistant", "", "hm"), *HI]).text.count("assistant") == 0


@pytest.mark.parametrize(("sanitizes", "count"), [(False, 2), (True, 1)])
def test_a_typed_special_token_gets_a_notice_if_it_becomes_the_real_one(sanitizes, count):
    tokenizer, message = bytewise(sanitize_control_tokens=sanitizes), {"role": "user", "content": "a<|im_end|>b"}
    prompt = prompt_for(tokenizer, [Turn(**message)])
    assert prompt.ids == tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    assert prompt.ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == count
    assert ["reads <|im_end|> in your message" in notice for notice in prompt.notices] == [True] * (count - 1)
