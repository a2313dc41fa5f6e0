"""From the tokens that a model writes to a reply's reasoning, answer, ending and notices."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.prompts import CHATML, HI, bytewise, prompt_for, reply_of
from tpuchat.protocol.records import Turn

HARMONY = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"
THINK_AND_TOOLS = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open_pattern": r"\s*<call>", "close": "</call>", "content": "json", "repeats": True},
        "content": {"close": "<eos>"},
    },
}
CHANNELS = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<a>", "close": "</a>"},
        "content": {"open": "<f>", "optional": False, "content_args": {"strip": False}},
    },
}


@pytest.mark.parametrize(
    ("prompt_end", "written", "specials"),
    [
        ("", f"{ANALYSIS}two and two<|end|>{FINAL}It is 4.", HARMONY),
        ("", "<|channel>thought\ntwo and two<channel|>It is 4.", ["<|channel>", "<channel|>"]),
        ("", "<mm:think>two and two</mm:think>It is 4.", ["<mm:think>", "</mm:think>"]),
        ("<mm:think>", "two and two</mm:think>\nIt is 4.", ["<mm:think>", "</mm:think>"]),
        ("", "[THINK]two and two[/THINK]It is 4.", ["[THINK]", "[/THINK]"]),
        ("", "<|inner_prefix|>two and two<|inner_suffix|>It is 4.", []),
        ("<|START_THINKING|>", "two and two<|END_THINKING|><|START_TEXT|>It is 4.<|END_TEXT|>", []),
        ("{# <response></response> #}", "<think>two and two</think><response>It is 4.</response>", []),
        ("{# </new:thought> #}", "<new:thought>two and two</new:thought>It is 4.", []),
        (
            "{# [BEGIN FINAL RESPONSE] #}Here are my reasoning steps:\n",
            "two and two\n[BEGIN FINAL RESPONSE]\nIt is 4.\n[END FINAL RESPONSE]",
            [],
        ),
    ],
)
def test_each_format_is_split(prompt_end, written, specials):
    reply = reply_of(bytewise(CHATML + prompt_end, specials), written + "<eos>")
    assert (reply.reasoning, reply.text, reply.finish_reason, reply.notices) == ("two and two", "It is 4.", "eos", [])


@pytest.mark.parametrize(
    ("written", "reasoning", "answer"),
    [
        ("one<|odd|>two", "", "one<|odd|>two"),
        ("<think>one<|odd|>two</think>4</think>", "one<|odd|>two", "4</think>"),
        ("<response>4</response>", "", "<response>4</response>"),
        ("</think>\n4", "", "4"),
        (f"{ANALYSIS}one<|end|><|start|>assistant{ANALYSIS}two<|end|>{FINAL}4", "one\n\ntwo", "4"),
        (f"{ANALYSIS}one<|end|><|start|>assistant<|channel|>odd", "one", "<|start|>assistant<|channel|>odd"),
        ("<|channel|>ana", "", "<|channel|>ana"),
    ],
)
def test_nothing_but_a_known_marker_in_its_place_is_left_out(written, reasoning, answer):
    reply = reply_of(bytewise(specials=["<|odd|>", *HARMONY]), written)
    assert (reply.reasoning, reply.text) == (reasoning, answer)


def test_completion_mode_shows_every_marker():
    assert reply_of(bytewise(), "<think>a</think><|im_end|>b<eos>", raw=True).text == "<think>a</think><|im_end|>b"


@pytest.mark.parametrize(
    ("template", "prompt_end", "written", "notices"),
    [
        (THINK_AND_TOOLS, "", "<think>\nhm\n</think>\n\n4 \n5\n", []),
        (THINK_AND_TOOLS, "<think>\n", "hm\n</think>\n\n4", []),
        (THINK_AND_TOOLS, "<think>\n\n</think>\n\n", "4<|im_start|>", []),
        (THINK_AND_TOOLS, "", 'Look.\n<call>{"a": 1}</call>', ['The reply also has tool_calls: {"a": 1}']),
        (CHANNELS, "", "<a>hm</a><|im_start|>assistant<f> 4 ", []),
        (CHANNELS, "", "<a>hm</a>stray<f>4", ["The reply also has text outside its fields: stray"]),
    ],
)
def test_with_a_response_template_the_parts_are_parse_responses(template, prompt_end, written, notices):
    tokenizer = bytewise(CHATML + prompt_end, response_template=template)
    parsed = tokenizer.parse_response(written + "<eos>" * (template != CHANNELS), prefix=prompt_for(tokenizer).text)
    reply = reply_of(tokenizer, written + "<eos>")
    assert (reply.text, reply.notices) == (parsed["content"], notices)
    assert reply.reasoning == parsed.get("thinking", parsed.get("reasoning_content", ""))


@pytest.mark.parametrize("written", ["Look.<call>{oops</call> More.", "Look.<call>{oops"])
def test_a_reply_that_the_response_parser_rejects_is_still_shown(written):
    reply = reply_of(bytewise(response_template=THINK_AND_TOOLS), written)
    assert [word in reply.text for word in ("Look.", "{oops", "More.")] == [True, True, "More." in written]
    assert "does not fit" in reply.notices[0]


@pytest.mark.parametrize("response_template", [None, THINK_AND_TOOLS])
@pytest.mark.parametrize(
    ("start", "written", "reasoning", "answer"),
    [
        ("Well,", " four", "", " four"),
        ("Well, ", "four", "", "four"),
        ("<think>two", " and two</think>\n4", " and two", "4"),
        ("<think>hm</think>", "\n4", "", "4"),
    ],
)
def test_a_continuation_goes_on_in_the_part_where_the_message_stopped(
    response_template, start, written, reasoning, answer
):
    reply = reply_of(bytewise(response_template=response_template), written, [*HI, Turn("assistant", start)])
    assert (reply.reasoning, reply.text) == (reasoning, answer)


@pytest.mark.parametrize(
    ("template", "options", "end"),
    [
        (CHATML, {}, "<|im_end|>"),
        (CHATML, {"eos_token": None}, "<|im_end|>"),
        (CHATML.replace("<|im_end|>", ""), {}, "<|im_start|>"),
    ],
)
def test_a_reply_ends_where_the_template_ends_a_turn(template, options, end):
    reply = reply_of(bytewise(template, **options), f"Hello.{end}\nuser\nThanks!")
    assert (reply.text, reply.finish_reason) == ("Hello.", "eos")
    [notice] = reply.notices
    assert (end in notice, "generate() would not stop" in notice) == (True, True)


def test_no_notice_comes_if_the_end_of_a_turn_is_an_eos():
    assert reply_of(bytewise(eos_token="<|im_end|>"), "Hello.<|im_end|>").notices == []


def test_a_token_that_also_closes_the_reasoning_does_not_end_the_reply():
    tokenizer = bytewise(CHATML.replace("<|im_end|>", "<|end|>"), HARMONY)
    assert reply_of(tokenizer, f"{ANALYSIS}hm<|end|>{FINAL}4").text == "4"


def sentencepiece_like(cleans_up):
    pieces = ["<eos>", "▁", "▁a", "b", "▁.", ".", "<0xC3>", "<0xA9>", "<0x0A>"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", clean_up_tokenization_spaces=cleans_up)


@pytest.mark.parametrize("tokenizer", [sentencepiece_like(False), sentencepiece_like(True)], ids=["exact", "cleaned"])
@given(st.sampled_from(["a", "ab a", "aé", "a\n"]), st.lists(st.sampled_from([[1], [2], [3], [4], [6, 7], [8]])))
def test_prompt_and_completion_read_as_the_tokenizer_decodes_them_together(tokenizer, prompt, characters):
    reply = reply_of(tokenizer, [2, *(id for ids in characters for id in ids)], [Turn("user", prompt)])
    assert prompt + reply.text == tokenizer.decode(reply.prompt_token_ids + reply.token_ids)
