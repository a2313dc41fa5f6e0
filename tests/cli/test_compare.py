"""`tpuchat compare`."""

import json

import pytest
from click.testing import CliRunner

from tests.support import tiny
from tests.support.driving import flags_for, refusal, saved_replies
from tpuchat.cli import cli


@pytest.fixture
def compare(warm):
    def run(prompts, *arguments):
        command = ["compare", "-", "--keep", "--max-new-tokens=6", *flags_for(warm), *arguments]
        return CliRunner().invoke(cli, command, input=prompts, catch_exceptions=False)

    return run


def test_both_replies_are_those_of_transformers_and_a_refused_prompt_fails_alone(compare, warm):
    records = [{"prompt": "w9"}, {"prompt": "w9 " * 20_000}, {"system": "w20", "prompt": "w10"}]
    result = json.loads(compare("\n".join(map(json.dumps, records)), "--against=system=w20", "--json").stdout)
    first, too_long, last = result["prompts"]
    model, tokenizer = tiny.reference(warm["model"])
    ours, theirs = (
        tiny.greedy(model, tokenizer.encode(f"{system}<user> w9 <end> <assistant>"), 6)
        for system in ("", "<system> w20 <end> ")
    )
    assert (first["reply"]["token_ids"], first["against"]["token_ids"]) == (ours, theirs)
    assert first["first_difference"] == next(index for index in range(6) if ours[index] != theirs[index])
    assert too_long["differs"] is None
    assert "The context holds 16,384 tokens" in too_long["reply"]["error"]
    assert (last["differs"], last["where"]) == (False, "line 3 of the piped input")
    assert [result[name] for name in ("different", "same", "failed", "sampled")] == [1, 1, 1, False]
    assert saved_replies() == []


def test_sampled_sides_share_a_seed_for_each_prompt(compare):
    done = compare("w9\nw9\n", "--temperature=5", "--against=drafting=off", "--json")
    result = json.loads(done.stdout)
    assert result["same"] == 2
    assert len({prompt[side]["seed"] for prompt in result["prompts"] for side in ("reply", "against")}) == 2
    assert "Replies are sampled, not greedy" in done.stderr


def test_the_report_marks_the_first_difference(compare, warm):
    model, tokenizer = tiny.reference(warm["model"])
    words = tokenizer.convert_ids_to_tokens(tiny.greedy(model, tokenizer.encode("<user> w9 <end> <assistant>"), 6))
    report = " ".join(compare("w9\n", "--against=max_new_tokens=2").stdout.split())
    shared, rest = " ".join(words[:2]), " ".join(words[2:])
    assert "line 1: differs at token 3" in report
    assert f"> w9 {shared}▶ {rest} │ {shared}▶" in report


def test_it_fails_if_no_prompt_is_answered(compare):
    assert "No prompt was answered by both sides" in refusal(compare, "w9 " * 20_000, "--against=top_k=3")
