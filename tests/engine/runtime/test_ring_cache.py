"""A sliding-window layer keeps only its window and some slack, and every reply is still transformers' own."""

import pytest

from tests.support import backends, tiny
from tests.support.loading import prepare
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.engine.runtime.ring_cache import SLACK

pytestmark = pytest.mark.usefixtures("fresh_compiler")
CONTEXT = 2600
LOOPS = {
    "eager": lambda model: Loop(model, backends.cpu(), "never", CONTEXT),
    "captured": lambda model: Loop(model, backends.cpu(compiler="eager"), "always", CONTEXT),
    "padded": lambda model: Loop(model, backends.Padded(), "always", CONTEXT),
}


@pytest.mark.parametrize(
    ("kind", "way"), [("gemma3", "eager"), ("gemma3", "captured"), ("gemma3", "padded"), ("gpt_oss", "padded")]
)
def test_edits_are_exact_and_only_those_beyond_the_ring_read_the_prompt_again(kind, way):
    loop = LOOPS[way](tiny.model(kind))
    turns = loop.play_past_the_ring()
    assert_tokens_are_transformers(turns, tiny.model(kind))
    assert [cached for *_, cached in turns] == [0, 1025, 1499, 1200, 0]
    assert [buffer.shape[2] for buffer in loop.runner.cache.kv_buffers] == [8 + SLACK] * 2 + [CONTEXT] * 2
    assert loop.notices == []


def test_a_last_chunk_that_starts_early_at_the_end_of_the_context_is_exact():
    loop, prompt = LOOPS["padded"](tiny.model("gemma3")), tiny.ids(CONTEXT - 3)
    assert loop.reply(prompt[:2200], 2).token_ids == tiny.greedy(tiny.model("gemma3"), prompt[:2200], 2)
    assert loop.reply(prompt, None).token_ids == tiny.greedy(tiny.model("gemma3"), prompt, 3)


@pytest.mark.parametrize("length", [500, 1036, 1500])  # At 1,036, the window lies in the slots that a check writes.
def test_compiling_between_turns_keeps_a_ring_whether_or_not_it_has_wrapped(length):
    loop, prompt = Loop(tiny.model("gemma3"), backends.Padded(), "auto", CONTEXT), tiny.ids(length)
    loop.reply(prompt, 2)
    while loop.warmup.pending:
        loop.warmup.compile_next()
    reply = loop.reply(prompt, 5)
    assert (reply.cached_tokens, reply.token_ids) == (length - 1, tiny.greedy(tiny.model("gemma3"), prompt, 5))


def test_the_planner_counts_the_ring_and_not_the_context(saved):
    planned = prepare(saved("gemma3"), context=CONTEXT).plan.cache_bytes_per_rank
    assert planned == [LOOPS["eager"](tiny.model("gemma3")).runner.cache.bytes] == [(8 + SLACK + CONTEXT) * 256]
