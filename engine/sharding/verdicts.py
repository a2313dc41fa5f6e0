"""Tries the styles that a user could give one pattern, so that a client can show which would be refused."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from tpuchat import text
from tpuchat.engine.sharding import tp_plan
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.engine.sharding.planner import trial_plan
from tpuchat.engine.sharding.valid_layouts import Styles
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import JudgeStyles, StyleVerdict
from tpuchat.protocol.records import Hardware, Plan

_OFFERED = {
    "linear": ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "unit_colwise", "packed_colwise"),
    "embedding": ("embedding_rowwise", "embedding_colwise"),
    "parameter": ("colwise", "rowwise", "packed_colwise", "packed_rowwise"),
}


def judge_styles(spec: ModelSpec, hardware: Hardware, options: EngineOptions, query: JudgeStyles) -> list[StyleVerdict]:
    """Plan the model once for each style that suits the pattern's kind of module, or that it has already."""

    def plan_with(rules: Styles) -> Plan:
        return trial_plan(spec, hardware, replace(options, tp_rules=rules), query.tp)

    pattern, overrides = query.pattern, tp_plan.normalize(spec, query.rules)
    styles = [*_OFFERED.get(spec.kinds.get(pattern, ""), ()), "replicate"]
    styles += filter(None, (spec.default_rules.get(pattern), overrides.get(pattern)))
    without_it = {other: style for other, style in overrides.items() if other != pattern}
    with suppress(tp_plan.WrongOutput):
        if planners_own := plan_with(without_it).rules.get(pattern):
            styles.append(planners_own.style)
    return [_judge(plan_with, overrides | {pattern: style}, pattern) for style in dict.fromkeys(styles)]


def _judge(plan_with: Callable[[Styles], Plan], rules: Styles, pattern: str) -> StyleVerdict:
    style = rules[pattern]
    try:
        plan = plan_with(rules)
    except tp_plan.WrongOutput as wrong:
        companions: Styles = {}
        with suppress(tp_plan.WrongOutput):
            if pattern not in wrong.suggested_rules and plan_with(rules | wrong.suggested_rules).fits:
                companions = wrong.suggested_rules
        return StyleVerdict(style, wrong.why, companions)
    if not plan.fits:
        return StyleVerdict(
            style, f"each chip would need {text.size(plan.needed_bytes)} of {text.size(plan.memory_bytes)}"
        )
    return StyleVerdict(style, weight_bytes_per_rank=max(plan.weight_bytes_per_rank))
