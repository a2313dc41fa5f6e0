"""Plans from a config alone. test_group.py shows that the forms they take give the right tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.driving import ROOT, refusal, tpuchat, tpuchat_json
from tests.support.loading import prepare
from tpuchat.chips import GIB
from tpuchat.engine.loading import hf_config, weights
from tpuchat.engine.sharding import tp_plan
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.engine.sharding.verdicts import judge_styles
from tpuchat.protocol.queries import JudgeStyles

GLM, MOE, QWEN = (ROOT / "tests/fixtures" / name for name in ("glm-4-9b", "qwen3-30b-a3b", "qwen3-8b"))
GUIDE = {f"layers.*.self_attn.{name}_proj": "replicated_with_grad_allreduce" for name in "qkvo"}
ATTENTION = "model.layers.*.self_attn"
STYLES = ["colwise", "rowwise", "unit_colwise", "colwise_gather_output", "rowwise_split_input", "replicate"]


def test_glm_on_four_chips_takes_a_third_less_than_with_the_guides_override():
    ours, guides = (prepare(GLM, "v5e", tp=4, tp_rules=overrides).plan for overrides in ({}, GUIDE))
    assert round(max(ours.weight_bytes_per_rank) / GIB, 2) == 4.42
    assert round(max(guides.weight_bytes_per_rank) / GIB, 2) == 6.37
    repair = ours.rules[f"{ATTENTION}.k_proj"]
    assert (repair.style, repair.source) == ("unit_colwise", "auto")
    assert "2 KV heads do not divide among 4 ranks" in repair.reason
    assert guides.rules[f"{ATTENTION}.k_proj"].source == "user"


def test_experts_are_sharded_and_four_kv_heads_are_solved_on_eight_ranks():
    four, eight = (prepare(MOE, "v6e", tp=tp).plan for tp in (4, 8))
    assert max(four.weight_bytes_per_rank) < 15 * GIB
    assert eight.rules[f"{ATTENTION}.k_proj"].shard_shape == [128, 2048]


@pytest.mark.parametrize(("chip", "chips"), [("v5e", 4), ("v6e", 1), ("v7", 1)])
def test_auto_takes_the_fewest_valid_chips_that_fit(chip, chips):
    plan = prepare(QWEN, chip).plan
    assert (plan.tp_size, plan.fits) == (chips, True)


def test_a_model_with_no_tp_plan_takes_one_v7_device(saved):
    assert prepare(saved("gpt2"), "v7", tp=1).plan.fits


def test_a_plan_leaves_a_margin_in_the_memory_that_libtpu_offers():
    assert prepare(QWEN, "v5e").plan.memory_bytes == pytest.approx(0.97 * 15.75 * GIB)


def test_the_largest_context_is_the_last_that_fits_and_counts_the_plain_paths_second_cache():
    def plan(context, fast_path):
        return prepare(MOE, "v5e", tp=4, context=context, fast_path=fast_path).plan

    largest = plan(16, "off").max_context
    assert [plan(context, "off").fits for context in (largest, largest + 1)] == [True, False]
    assert plan(largest + 1, "on").fits
    assert [plan(largest, fast_path).cache_copies for fast_path in ("on", "off")] == [1, 2]


@pytest.mark.parametrize(
    ("model", "chip", "options", "chips", "context"),
    [(QWEN, "v6e", {}, 1, 32768), (QWEN, "v5e", {"quantize": "int8"}, 1, 26624), (MOE, "v5e", {}, 4, 4096)],
)
def test_the_default_context_grows_to_fit_the_chips_that_4096_tokens_take(model, chip, options, chips, context):
    plan = prepare(model, chip, **options).plan
    assert (plan.tp_size, plan.context, plan.fits) == (chips, context, True)
    assert prepare(model, chip, context=4096, **options).plan.tp_size == chips


def test_the_plain_path_is_planned_on_the_chips_and_context_that_the_fast_one_took():
    plain = prepare(QWEN, "v5e", quantize="int8").on_the_plain_path()
    assert (plain.tp_size, plain.context, plain.fits) == (1, 26624, False)


def test_the_default_context_keeps_to_the_models_limit_and_to_the_static_loop(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 5000}
    rescaling = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors}}
    limited = tiny.save(tmp_path / "limited", "llama", max_position_embeddings=6000)
    rescaled = tiny.save(tmp_path / "rescaled", "phi3", original_max_position_embeddings=5000, **rescaling)
    assert [prepare(folder).plan.context for folder in (limited, rescaled)] == [6000, 5000]


def test_a_model_that_cannot_fit_is_refused_before_the_download(hub):
    hub.add("team/8b", QWEN, **{"model.safetensors": b"x"})
    assert "It would fit with --tp 4" in refusal(weights.require_loadable, prepare("team/8b", "v5e", tp=1))
    assert [name for name, *_ in hub.served] == ["config.json"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_rules": {"lm_head": "colwize"}}, "The nearest valid one is colwise."),
        ({"tp_rules": {"layers.*.mlp.dwn_proj": "rowwise"}}, "nearest valid one is model.layers.*.mlp.down_proj"),
        ({"tp_rules": {"lm_head": "colwise"}}, "--tp-rule 'lm_head=colwise_gather_output'"),
        ({"tp_rules": {"layers.*.self_attn.k_proj": "colwise"}}, "would give wrong output"),
        ({"tp": 3}, "Give one of 1, 4, 8"),
    ],
)
def test_a_bad_override_is_refused_with_the_nearest_valid_choice(options, message):
    assert message in refusal(lambda: prepare(GLM, "v6e", **{"tp": 4} | options).plan)


def test_the_verdict_on_each_style_is_the_one_that_a_load_would_get():
    prepared, pattern = prepare(GLM, "v5e", tp=4), f"{ATTENTION}.k_proj"
    query = JudgeStyles(4, {}, pattern)
    verdicts = {one.style: one for one in judge_styles(prepared.spec, prepared.hardware, prepared.options, query)}
    assert [style for style, verdict in verdicts.items() if not verdict.refusal] == ["unit_colwise"]
    assert verdicts["colwise"].refusal == "32 heads and 2 KV heads do not divide among 4 ranks"
    for style, verdict in verdicts.items():
        if verdict.refusal:
            assert verdict.refusal in refusal(prepared.planned, tp_rules={pattern: style})
    fixed = prepared.planned(tp_rules={pattern: "replicate"} | verdicts["replicate"].companions)
    assert (fixed.rules[pattern].style, fixed.reason) == ("replicate", "as you chose")


def test_a_plan_says_how_each_weight_is_cut(saved):
    cuts = prepare(MOE, "v6e", tp=8).plan.cuts
    keys, experts = cuts[f"{ATTENTION}.k_proj"], cuts["model.layers.*.mlp.experts.gate_up_proj"]
    assert (keys.axis, keys.sizes, keys.head_size, keys.layers) == (0, [128] * 4, 128, 48)
    assert (experts.shape, experts.axis, experts.sizes, experts.packed) == ([128, 1536, 2048], 1, [192] * 8, True)
    tied = prepare(saved("qwen3"), tp=4).plan.cuts["lm_head"]
    assert (tied.sizes, tied.bytes) == ([63, 63, 63, 61], 0)


def is_proven(styles, heads, kv_heads, ranks):
    """The forms that test_group.py runs, written out apart from the planner's own reasoning."""
    q, k, v, o = (styles[f"{ATTENTION}.{name}_proj"] for name in "qkvo")
    groups = styles.get(ATTENTION)
    if (q, k, v, o, groups) == ("colwise", "colwise", "colwise", "rowwise", None):
        return heads % ranks == kv_heads % ranks == 0
    if (q, k, v, o, groups) == ("colwise", "unit_colwise", "unit_colwise", "rowwise", "local_kv_groups"):
        return heads % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads)
    return groups is None and {q, k, v, o} <= {"colwise_gather_output", "rowwise_split_input", "replicate"}


@settings(max_examples=300)
@given(
    st.integers(1, 8),
    st.integers(1, 6),
    st.integers(2, 8),
    st.dictionaries(st.sampled_from([f"{ATTENTION}.{name}_proj" for name in "qkvo"]), st.sampled_from(STYLES)),
)
def test_every_accepted_plan_is_a_proven_form(kv_heads, group, ranks, overrides):
    heads = kv_heads * group
    config = tiny.config("llama", num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=8 * heads)
    spec = ModelSpec.from_model(hf_config.skeleton(config, "m", None, False), "m", "", "float32", widened=False)
    try:
        accepted = tp_plan.resolve(spec, ranks, overrides)
    except tp_plan.WrongOutput as refused:
        assert overrides
        accepted = tp_plan.resolve(spec, ranks, overrides | refused.suggested_rules)
    assert is_proven({pattern: rule.style for pattern, rule in accepted.items()}, heads, kv_heads, ranks)


@pytest.mark.slow
def test_the_command_has_the_promised_fields(tmp_path):
    (tmp_path / "plan.py").write_text(f"tp_plan = {GUIDE}")
    plan = tpuchat_json(
        "plan", GLM, "--chip", "v5e", "--tp-plan", tmp_path / "plan.py", "--tp-rule", "lm_head=replicate"
    )
    assert (plan["tp_size"], plan["fits"], plan["valid_tp_sizes"][:3]) == (4, True, [1, 4, 8])
    assert len(plan["weight_bytes_per_rank"]) == len(plan["cache_bytes_per_rank"]) == 4
    assert plan["rules"]["lm_head"]["source"] == "user"
    assert plan["max_context"] > 4096
    assert "unit_colwise" in tpuchat("plan", GLM, "--chip", "v5e").stdout
