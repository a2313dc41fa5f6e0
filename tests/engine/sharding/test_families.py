"""The planner on models of real size, from their configs alone."""

import dataclasses
import re

import pytest
from msgspec.structs import replace

from tests.engine.sharding.test_planner import QWEN
from tests.support import tiny
from tests.support.loading import prepare
from tests.sweep import architectures
from tpuchat.engine.sharding import memory, planner, tp_plan
from tpuchat.engine.sharding.planner import styles_of


@pytest.fixture
def real(tmp_path):
    """The folder of a model type's default config, which has the sizes of a real model."""

    def save(model_type):
        architectures.default_config(model_type).save_pretrained(tmp_path / model_type)
        return tmp_path / model_type

    return save


@pytest.mark.slow
@pytest.mark.parametrize("model_type", architectures.CURRENT)
def test_on_eight_ranks_at_most_15_percent_of_the_weights_stay_whole(model_type, real):
    spec = prepare(real(model_type), "v6e").spec
    styles = styles_of(tp_plan.resolve(spec, 8, {}))
    whole = sum(weight.bytes for weight in spec.weights if memory.split_axis(weight, styles) is None)
    assert whole <= 0.15 * sum(weight.bytes for weight in spec.weights)


def test_experts_that_cannot_be_split_get_a_rule_that_says_why(tmp_path):
    folder = tiny.save(tmp_path, "qwen3_moe", moe_intermediate_size=50)
    rule = prepare(folder, "v6e", tp=4).plan.rules["model.layers.*.mlp.experts"]
    assert (rule.style, "stays whole because" in rule.reason) == ("replicate", True)


def test_latent_attention_is_counted_as_it_is_stored_and_whole_on_every_rank(real):
    spec = prepare(real("deepseek_v3"), "v6e").spec
    styles = styles_of(tp_plan.resolve(spec, 8, {}))
    assert memory.cache_bytes(spec, {}, ranks=1, tokens=1) == memory.cache_bytes(spec, styles, 8, 1) == 70_272


def test_an_override_that_was_right_without_an_inferred_layout_still_is(real):
    rules = prepare(real("gpt_oss"), "v6e", tp=8, tp_rules={"self_attn.q_proj": "colwise_gather_output"}).plan.rules
    assert [pattern for pattern in rules if "self_attn" in pattern] == ["model.layers.*.self_attn.q_proj"]


def test_the_number_of_chips_that_is_advised_is_the_fewest_that_fit(real):
    prepared = prepare(real("gpt_oss"), "v5e", tp=8)
    prepared = dataclasses.replace(prepared, hardware=replace(prepared.hardware, tp_sizes=[1, 4, 8]))  # One host.
    chips = int(re.search(r"It would fit on a slice of (\d+) such chips", prepared.plan.advice)[1])

    def fits(ranks):
        hardware, options = replace(prepared.hardware, tp_sizes=[ranks]), replace(prepared.options, tp=ranks)
        return planner.make_plan(prepared.spec, hardware, options).fits

    assert (fits(chips), fits(chips // 2)) == (True, False)


@pytest.mark.parametrize("context", [4096, 40960])
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize("tp", [1, 4])
def test_every_flag_that_is_advised_makes_the_model_fit(chip, context, tp):
    options = {"context": context, "tp": tp, "dtype": "float32"}
    plan = prepare(QWEN, chip, **options).plan
    flags = re.findall(r"--(tp|context|dtype|quantize) (\w+)", plan.advice)
    assert plan.fits or flags
    for name, value in flags:
        advised = options | {name: int(value) if value.isdigit() else value}
        assert prepare(QWEN, chip, **advised).plan.fits, name
