"""Each program is checked before a reply uses it, and whatever fails gives way, with a notice, to something right."""

import pytest
import torch

from tests.support import backends, tiny
from tests.support.backends import Faulty, forgets
from tests.support.driving import refusal
from tests.support.loop import Loop, assert_tokens_are_transformers
from tpuchat.engine.backends.step import Compilation
from tpuchat.engine.runtime.self_check import MIN_SPREAD_IN_16_BITS, SelfCheck, relative_errors
from tpuchat.engine.runtime.span_cache import SpanCache
from tpuchat.protocol.records import Problem

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def cannot_be_built(step):
    raise AttributeError("a private name has moved")


def samples_the_next_id(step):
    def run():
        logits, summary = step.run()
        return logits, summary + torch.eye(len(summary))[0]

    return run


def fills_the_cache_with_nans(step):
    def run():
        outputs = step.run()
        step.kv_buffers[0].fill_(torch.nan)
        return outputs

    return run


@pytest.mark.parametrize(
    ("kind", "tokens", "fault", "why"),
    [
        ("llama", 1, cannot_be_built, "a private name has moved"),
        ("llama", 1, forgets(lambda step: step.kv_buffers), "away from a plain forward pass"),
        ("llama", 32, forgets(lambda step: step.kv_buffers), "away from a plain forward pass"),
        ("llama", 32, fills_the_cache_with_nans, "away from a plain forward pass"),
        ("lfm2", 1, forgets(lambda step: step.state[:1]), "away from a plain forward pass"),
        ("llama", 1, forgets(lambda step: [step.position]), "sampled differently"),
        ("llama", 1, forgets(lambda step: [step.input_ids]), "did not hand its token and position on"),
        ("llama", 1, samples_the_next_id, "sampled differently"),
    ],
)
def test_a_fast_program_that_is_wrong_gives_way_to_the_plain_path(kind, tokens, fault, why):
    loop = Loop(tiny.model(kind), Faulty(tokens, fault))
    [notice] = loop.notices
    assert notice.startswith("The fast path is off, because")
    assert why in notice
    assert len(loop.runner.programs) == (3 if kind == "lfm2" else 4)
    assert_tokens_are_transformers(loop.play(), tiny.model(kind))


def test_logits_far_from_zero_may_be_rounded_to_bfloat16_but_not_be_wrong():
    expected = torch.randn(6, 1000, generator=torch.Generator().manual_seed(0)) - 100
    assert relative_errors(expected.bfloat16().float(), expected, MIN_SPREAD_IN_16_BITS).max() < 0.05
    assert relative_errors(expected.flip(0), expected, MIN_SPREAD_IN_16_BITS).min() > 0.2


def test_in_float32_logits_far_from_zero_are_held_to_their_own_spread():
    model, expected = tiny.model("llama"), torch.randn(6, 1000, generator=torch.Generator().manual_seed(0)) - 100
    error = SelfCheck(model, backends.Padded(), 512)._typical_error(expected * 1.04, expected)
    assert error == pytest.approx(0.04, rel=0.01)


def test_with_the_fast_path_off_none_of_it_is_built():
    assert Loop(tiny.model("llama"), Faulty(1, cannot_be_built), fast_path=False).notices == []


@pytest.mark.parametrize("fault", [cannot_be_built, forgets(lambda step: step.kv_buffers), fills_the_cache_with_nans])
def test_an_optional_shape_that_fails_is_left_out_and_the_checked_programs_go_on(fault):
    loop = Loop(tiny.model("llama"), Faulty(256, fault))
    [notice] = loop.notices
    assert notice.startswith("Going on without the compiled prefill step 256 × 512, because")
    assert_tokens_are_transformers(loop.play(), tiny.model("llama"))


def test_a_step_that_samples_a_draft_wrongly_is_left_out():
    def samples_the_second_row_wrongly(step):
        def run():
            *logits, summaries = step.run()
            summaries[1, 0] += 1
            return *logits, summaries

        return run

    [notice] = Loop(tiny.model("llama"), Faulty(8, samples_the_second_row_wrongly)).notices
    assert "verify step 8 × 512, because the device and the host sampled differently" in notice


def test_a_step_whose_logits_are_wrong_only_after_drafted_tokens_is_left_out():
    def reverses_the_later_rows(step):
        def run():
            first, *later, summaries = step.run()
            return first, *(row.flip(0) for row in later), summaries

        return run

    [notice] = Loop(tiny.model("llama"), Faulty(8, reverses_the_later_rows)).notices
    assert "verify step 8 × 512, because the logits of a step were" in notice


def test_a_captured_step_still_works_after_another_shape_has_failed():
    backend = backends.cpu(compiler="eager")
    compile_step = backend.compile_fast_step
    backend.compile_fast_step = lambda step, group: (
        Compilation(lambda: fills_the_cache_with_nans(step))
        if step.shape.kind == "verify"
        else compile_step(step, group)
    )
    loop = Loop(tiny.model("llama"), backend)
    assert [shape.kind for shape in loop.runner.programs] == ["decode"]
    assert_tokens_are_transformers(loop.play(), tiny.model("llama"))


def test_where_replies_start_eagerly_a_first_program_that_fails_gives_way_to_the_plain_path():
    class LateFault(Faulty):
        compiles_eager_ops, prefill_chunks = False, ()

    loop = Loop(tiny.model("llama"), LateFault(1, samples_the_next_id))
    assert [notice.partition(",")[0] for notice in loop.notices] == ["The fast path is off"]
    assert_tokens_are_transformers(loop.play(), tiny.model("llama"))


def test_if_the_plain_path_would_not_fit_the_engine_says_so_rather_than_running_out_of_memory():
    obstacle = Problem("It does not fit.", "Give --context 100.")
    message = refusal(Loop, tiny.model("llama"), Faulty(1, cannot_be_built), plain_obstacle=obstacle)
    assert "a private name has moved). It does not fit.\nGive --context 100." in message


def test_the_check_runs_the_same_steps_whether_or_not_it_finds_a_fault():
    """In a group, a rank that stopped early would leave the others waiting in a collective."""

    def steps_run(fault):
        steps = []

        def counted(step):
            program = fault(step)
            return lambda: steps.append(1) or program()

        Loop(tiny.model("llama"), Faulty(1, counted), "auto")
        return len(steps)

    faults = [fills_the_cache_with_nans, samples_the_next_id, forgets(lambda step: step.kv_buffers)]
    assert [steps_run(fault) for fault in faults] == [steps_run(lambda step: step.run)] * 3


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("length", [20, 1100])
@pytest.mark.parametrize("padded", [False, True], ids=["cpu", "padded"])
def test_compiling_and_checking_between_turns_keeps_the_whole_cache(kind, length, padded):
    backend = backends.Padded() if padded else backends.cpu(compiler="eager", draft_tokens=0)
    loop, first = Loop(tiny.model(kind), backend, "auto", context=2048), tiny.ids(length)
    second = first + loop.reply(first, 5).token_ids + tiny.ids(4)
    assert loop.warmup.pending
    while loop.warmup.pending:
        loop.warmup.compile_next()
    reply = loop.reply(second, 5)
    assert (loop.notices, reply.cached_tokens) == ([], length + 4)
    assert reply.token_ids == tiny.greedy(tiny.model(kind), second, 5)


def long_rope_model():
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40, **factors}
    return tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=40)


def guided_model():
    model = tiny.model("llama")
    model.generation_config.update(guidance_scale=3.0)
    return model


def model_that_forgets_where_it_is():
    """Right with transformers' own cache, and wrong with ours. Only this object is, so its twin passes."""
    model = tiny.model("llama")

    def restart_positions(_, args, kwargs):
        if isinstance(kwargs["cache"], SpanCache):
            kwargs["position_ids"] = torch.arange(kwargs["input_ids"].shape[1])[None]

    model.model.register_forward_pre_hook(restart_positions, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (long_rope_model, "positions are rescaled past 40"),
        (guided_model, "guidance_scale"),
        (model_that_forgets_where_it_is, "away from a plain forward pass"),
        (lambda: tiny.model("openai-gpt", max_position_embeddings=512), "standard cache"),
        (lambda: tiny.model("minimax", num_local_experts=4), "a cache class of its own"),
    ],
)
def test_a_model_that_the_loop_cannot_serve_falls_back_with_a_notice(make, why):
    loop = Loop(make(), backends.cpu(), "never")
    [notice] = loop.notices
    assert "plain generate()" in notice
    assert why in notice
    assert loop.reply(tiny.ids(36), 10).token_ids == tiny.greedy(make(), tiny.ids(36), 10)


def test_a_model_that_fails_on_both_compiled_paths_ends_up_with_generate():
    loop = Loop(model_that_forgets_where_it_is(), backends.Padded())
    assert [notice.partition(",")[0] for notice in loop.notices] == ["The fast path is off", "Using plain generate()"]
    assert loop.reply(tiny.ids(36), 10).token_ids == tiny.greedy(tiny.model("llama"), tiny.ids(36), 10)


def test_in_the_fallback_logprobs_are_still_the_models_own():
    [entry] = Loop(guided_model(), backends.cpu(), "never").reply(tiny.ids(36), 1, logprobs=1).logprobs
    assert entry.logprob == pytest.approx(float(tiny.logprobs(tiny.model("llama"), tiny.ids(36))[entry.id]))


def test_a_compile_after_warm_up_is_flagged_with_the_guard_that_failed():
    model = tiny.model("llama")
    loop = Loop(model, backends.AsCuda(), "auto")
    loop.warmup.compile_next()
    model.model.norm.variance_epsilon *= 2
    loop.reply(tiny.ids(5), 3)
    late = loop.compiles[-1]
    assert late.unexpected
    assert "variance_epsilon" in late.reason
    assert late.seconds > 0
