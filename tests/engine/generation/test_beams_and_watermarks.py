"""Beam search, watermarks and comparisons."""

import math

import pytest
import torch
from transformers import SynthIDTextWatermarkingConfig, WatermarkingConfig

from tests.support import tiny
from tests.support.driving import chatting
from tpuchat import paths
from tpuchat.errors import Failure
from tpuchat.session import archive, detection
from tpuchat.session.compare import compare, first_difference, keep, token_at

KEYS = [918273, 22, 333, 4444, 55, 666]


async def test_beams_are_generates_and_become_siblings_with_scores(warm):
    async with chatting(**warm, beams=3, max_new_tokens=6) as chat:
        prompt = (await chat.say("w9")).prompt_token_ids
        siblings = chat.conversation.siblings(chat.conversation.branch[-1])
        assert siblings[0] is chat.conversation.branch[-1]
        replies = [chat.conversation.reply(message) for message in siblings]
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True, "return_dict_in_generate": True}
    expected = tiny.reference(warm["model"])[0].generate(torch.tensor([prompt]), max_new_tokens=6, **options)
    assert [reply.token_ids for reply in replies] == expected.sequences[:, len(prompt) :].tolist()
    assert [reply.score for reply in replies] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)


async def test_beam_search_can_be_cancelled_and_leaves_the_ordinary_path_as_it_was(warm):
    async with chatting(**warm, beams=2, max_new_tokens=16000) as chat:
        message = chat.send("w9")
        await chat.until(lambda: chat.engine.activity.startswith("Searching 2 beams"))
        chat.replies.cancel()
        assert (await chat.finished(message)).finish_reason == "cancelled"
        await chat.change({"watermark": "green"})
        await chat.say("w10")
        assert "cannot be watermarked" in chat.observer.refusals[0].cause
        await chat.change({"watermark": None, "beams": None, "max_new_tokens": 5})
        tiny.assert_greedy(await chat.say("w11"), warm["model"])


@pytest.mark.parametrize(
    ("method", "config"),
    [("green", WatermarkingConfig(hashing_key=KEYS[0])), ("synthid", SynthIDTextWatermarkingConfig(5, KEYS))],
)
async def test_a_watermark_is_transformers_own_and_is_told_from_unmarked_text(warm, method, config):
    paths.config_file().write_text(f"watermark_keys = {KEYS}")
    async with chatting(**warm, watermark=method, max_new_tokens=20) as chat:
        greedy = await chat.say("w9")
        model = tiny.reference(warm["model"])[0]
        assert greedy.token_ids == tiny.greedy(model, greedy.prompt_token_ids, 20, watermarking_config=config)

        await chat.change({"temperature": 2, "seed": 1, "max_new_tokens": 150})
        marked = await chat.finished(message := chat.regenerate())
        [found] = await detection.of_reply(chat, message)
        assert (found.marked, len(found.marks)) == (True, 150)
        assert [one.method for one in await detection.of_text(chat, marked.text) if one.marked] == [method]
        await chat.change({"watermark_keys": [1, 2, 3]})
        assert not (await detection.of_reply(chat, message))[0].marked
        await chat.change({"watermark_keys": None, "watermark": None})
        await chat.finished(unmarked := chat.regenerate())
        assert [one.marked for one in await detection.of_reply(chat, unmarked)] == [False, False]
        assert str(KEYS[0]) not in archive.to_json(chat.conversation)


async def test_a_comparison_finds_the_first_differing_token_and_either_side_goes_on(warm):
    model = tiny.reference(warm["model"])[0]
    async with chatting(**warm, max_new_tokens=30, seed=3) as chat:
        prompt = (await chat.say("w9")).prompt_token_ids
        with pytest.raises(Failure, match="both sides would be the same"):
            await compare(chat, {"seed": "3"})
        comparison = await compare(chat, {"temperature": "0.5"})
        first, second = comparison.first.reply, comparison.second.reply
        left, right, place = first.token_ids, second.token_ids, first_difference(first, second)
        assert left[:place] == right[:place]
        assert left[place] != right[place]
        expected = tiny.logprobs(model, prompt + left[:place])
        for reply in (first, second):
            odds = token_at(reply, place)
            assert math.exp(odds.logprob) == pytest.approx(float(expected[odds.id].exp()), abs=1e-4)
        await keep(chat, comparison.first)
        assert (chat.conversation.branch[-1].content, chat.settings.sampling.temperature) == (
            comparison.first.reply.text,
            None,
        )
