"""Replies go on while a shape compiles, and wait only for a program that they cannot do without."""

import threading

import pytest
import torch

from tests.support import backends, tiny
from tests.support.driving import PATIENCE, refusal
from tests.support.loop import Loop
from tpuchat.client.engine_state import EngineState
from tpuchat.engine.backends.step import Compilation
from tpuchat.protocol.messages import Compiling

pytestmark = pytest.mark.usefixtures("fresh_compiler")
SAMPLING = {"temperature": 1.5, "repetition_penalty": 1.3, "seed": 7}


class InBackground(backends.Padded):
    def compile_fast_step(self, step, group):
        return super().compile_fast_step(step, group)._replace(compile=lambda: None)


def finish_warm_up(loop):
    while loop.warmup.pending:
        loop.warmup.advance()


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_cpu_replies_while_its_compiler_is_stuck(kind):
    entered, released = threading.Event(), threading.Event()

    def stuck_compiler(graph, _):
        entered.set()
        assert released.wait(PATIENCE)
        return graph

    loop, model, first = (
        Loop(tiny.model(kind), backends.cpu(compiler=stuck_compiler), "auto"),
        tiny.model(kind),
        tiny.ids(20),
    )
    second = first + loop.reply(first, 5).token_ids + tiny.ids(4)
    try:
        loop.warmup.advance()
        assert entered.wait(PATIENCE)
        loop.warmup.advance()
        during = loop.reply(second, 5)
        assert (during.token_ids, during.cached_tokens, loop.compiles) == (tiny.greedy(model, second, 5), 24, [])

        shown = EngineState()
        for event in loop.events:
            shown.apply(event)
        assert shown.compile_activity.startswith("Compiling decode")
        assert not shown.is_held_by_a_compile
    finally:
        released.set()
    finish_warm_up(loop)
    with torch.compiler.set_stance("fail_on_recompile"):
        after = loop.reply(second, 5)
    assert (after.token_ids, after.cached_tokens, loop.notices) == (during.token_ids, len(second) - 1, [])
    assert loop.runner.programs
    assert not any(one.unexpected for one in loop.compiles)


def test_a_reply_waits_out_a_trace_of_torch_fx_which_patches_every_module():
    entered, replied = threading.Event(), threading.Event()
    overlapped = []

    def traced(x):
        entered.set()
        overlapped.append(replied.wait(1))  # A reply that does not wait takes milliseconds.
        return x

    def tracing_compiler(graph, _):
        torch.fx.symbolic_trace(traced)
        return graph

    loop = Loop(tiny.model("llama"), backends.cpu(compiler=tracing_compiler), "auto")
    expected = tiny.greedy(tiny.model("llama"), tiny.ids(9), 5)
    loop.warmup.advance()
    assert entered.wait(PATIENCE)
    reply = loop.reply(tiny.ids(9), 5)
    replied.set()
    loop.warmup.abandon_compile()
    assert (reply.token_ids, overlapped) == (expected, [False])


def test_a_backend_with_no_background_leaves_no_compile_open():
    loop = Loop(tiny.model("llama"), backends.AsCuda(), "auto")
    loop.warmup.advance()
    assert [one.kind for one in loop.compiles] == ["decode"]


def test_an_error_in_the_background_costs_only_that_shape():
    class FailsLater(backends.Padded):
        def compile_fast_step(self, step, group):
            return Compilation(lambda: step.run, compile=(lambda: 1 / 0) if step.shape.kind == "verify" else None)

    loop = Loop(tiny.model("llama"), FailsLater(), "auto")
    finish_warm_up(loop)
    [notice] = loop.notices
    assert "without the compiled verify step" in notice
    assert "division by zero" in notice
    assert loop.reply(tiny.ids(9), 5).token_ids == tiny.greedy(tiny.model("llama"), tiny.ids(9), 5)


def test_a_long_context_starts_with_the_programs_of_a_short_one():
    short, long = (Loop(tiny.model("llama"), backends.Padded(), "auto", context) for context in (4096, 16384))
    assert list(short.runner.programs) == list(long.runner.programs)
    assert [str(shape) for shape in long.warmup.pending[:2]] == ["32 × 16384", "1 × 16384"]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("prompt_tokens", [4090, 4110], ids=["in the reply", "in the prompt"])
def test_a_chat_that_outgrows_its_programs_compiles_only_those_that_it_needs(kind, prompt_tokens):
    loop, prompt = Loop(tiny.model(kind), InBackground(), "auto", context=8192), tiny.ids(prompt_tokens)
    loop.warmup.advance()  # One of them is already under way.
    reply = loop.reply(prompt, 16, **SAMPLING)
    expected = Loop(tiny.model(kind), backends.cpu(), "never", context=8192).reply(prompt, 16, **SAMPLING)
    assert reply.token_ids == expected.token_ids
    assert [one.shape for one in loop.compiles[3:]] == ["32 × 8192", "1 × 8192"]
    assert not [event for event in loop.events if isinstance(event, Compiling)][-1].background


def test_if_those_cannot_be_compiled_the_reply_says_so_and_short_chats_go_on():
    class OnlyShort(backends.Padded):
        def compile_fast_step(self, step, group):
            assert step.shape.span <= 4096
            return Compilation(lambda: step.run)

    loop = Loop(tiny.model("llama"), OnlyShort(), "auto", context=8192)
    finish_warm_up(loop)
    loop.reply(tiny.ids(60, seed=1), 5)  # Another chat is in the cache.
    assert "Start again with --context 4096" in refusal(loop.reply, tiny.ids(4100), 2)
    assert loop.reply(tiny.ids(40), 5).token_ids == tiny.greedy(tiny.model("llama"), tiny.ids(40), 5)
