"""Template settings and continued messages, through a real engine."""

import json

import pytest

from tests.support import tiny
from tests.support.driving import chatting, flags_for, tpuchat, tpuchat_json

SWITCHED = tiny.TEMPLATE + "{{ ' w20' if enable_thinking is false }} {{ extra }}"


def test_the_flags_reach_the_prompt_and_an_edited_template_counts_at_once(warm, tmp_path):
    file, common = tmp_path / "my.jinja", ["--keep", "--max-new-tokens=2", *flags_for(warm)]
    flags = ["--chat-template", file, "--thinking=off", "--template-arg", "extra=w21"]
    assert "Cannot read" in tpuchat("ask", "w9", *flags, *common, status=2).stderr
    file.write_text(SWITCHED)
    first = tpuchat_json("ask", "w9", *flags, *common)
    assert (first["prompt_token_ids"], first["thinking"]) == ([3, 9, 1, 4, 20, 21], "off")
    file.write_text(SWITCHED + " w22")
    assert tpuchat_json("ask", "w10", "--continue", *common)["prompt_token_ids"][-3:] == [20, 21, 22]


def test_messages_that_end_with_the_assistant_are_continued_and_their_reasoning_is_sent(warm, tmp_path):
    messages = [{"role": "user", "content": "w9"}, {"role": "assistant", "content": "w10", "reasoning": "w11"}]
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    (tmp_path / "my.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content", "{{ m.reasoning_content }} {{ m.content"))
    common = ["--keep", "--max-new-tokens=3", "--chat-template", tmp_path / "my.jinja", *flags_for(warm)]
    first = tpuchat_json("ask", "--messages", tmp_path / "chat.json", *common)
    assert first["prompt_token_ids"] == [3, 9, 1, 4, 11, 10]
    assert first["token_ids"] == tiny.greedy(tiny.reference(warm["model"])[0], first["prompt_token_ids"], 3)
    following = tpuchat_json("ask", "w12", "--continue", *common)
    assert following["prompt_token_ids"] == first["prompt_token_ids"] + first["token_ids"] + [1, 3, 12, 1, 4]


@pytest.mark.slow
async def test_a_local_tokenizer_that_changes_is_loaded_again(saved, tmp_path):
    tiny.tokenizer(tiny.TEMPLATE + " w20").save_pretrained(tmp_path / "words")
    async with chatting(model=saved("llama"), tokenizer=str(tmp_path / "words"), max_new_tokens=2) as chat:
        assert (await chat.say("w9")).prompt_token_ids[-1] == 20
        tiny.tokenizer(tiny.TEMPLATE + " w21").save_pretrained(tmp_path / "words")
        reply = await chat.say("w9")
        assert (reply.prompt_token_ids[-1], reply.setup.tokenizer) == (21, str(tmp_path / "words"))
