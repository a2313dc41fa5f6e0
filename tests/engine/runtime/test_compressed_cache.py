"""Sparse attention keeps its compressed streams through the warm-up, and past the end of a ring."""

import pytest
import torch

from tests.support import backends, tiny
from tests.support.loop import Loop
from tests.sweep import architectures

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.slow
def test_checking_a_program_between_turns_keeps_the_groups_that_it_writes_over():
    config = architectures.default_config("deepseek_v4")
    config.num_attention_heads = config.o_groups = 2
    model = architectures.tiny_model(config)
    loop, first = Loop(model, backends.Padded(), "auto", context=1100), tiny.ids(1060)
    second = first + loop.reply(first, 2).token_ids + tiny.ids(3)
    assert loop.runner.cache.ring_size[0] < len(first)
    assert loop.warmup.pending
    while loop.warmup.pending:
        loop.warmup.compile_next()
    reply = loop.reply(second, 1, logprobs=20)
    assert (loop.notices, reply.cached_tokens) == ([], 1061)
    top = reply.logprobs[0].top
    expected = tiny.logprobs(model, second)[[one.id for one in top]]
    torch.testing.assert_close(torch.tensor([one.logprob for one in top]), expected, atol=1e-3, rtol=0)
