"""Builds the effective tp_plan: the model's default, repaired where it would fail, with the user's overrides."""

from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

import tpuchat.engine.sharding.styles  # noqa: F401  (registers our style)
from tpuchat.engine.sharding import valid_layouts, whole_weights
from tpuchat.engine.sharding.model_spec import ModelSpec
from tpuchat.engine.sharding.valid_layouts import Styles
from tpuchat.errors import BadInput, nearest
from tpuchat.protocol.parallel_styles import MEANINGS
from tpuchat.protocol.records import Rule

Rules = dict[str, Rule]
_ROW_SPLITS = ("embedding_rowwise", "colwise_gather_output", "colwise_rep")
_WHY_MISPLACED = {
    "colwise": "colwise would leave the output of {name} split in a way that the next step does not expect",
    "rowwise": "rowwise needs an input that is already split to match, and {name} does not get one",
    "unit_colwise": "unit_colwise is only for the keys and values of plain attention",
    "packed_colwise": "packed_colwise is only for a gate and an up projection that are fused into one weight",
}


class WrongOutput(BadInput):
    """The user's rules would silently give wrong output. `suggested_rules` would make them valid."""

    def __init__(self, cause: str, suggested_rules: Styles) -> None:
        flags = " ".join(f"--tp-rule '{pattern}={style}'" for pattern, style in suggested_rules.items())
        super().__init__(f"These rules would give wrong output: {cause}.", f"The nearest valid choice is {flags}")
        self.why, self.suggested_rules = cause, suggested_rules


def resolve(spec: ModelSpec, ranks: int, overrides: Styles) -> Rules:
    """Return the rule for each pattern. Raise WrongOutput if the overrides do not make a valid layout."""
    wanted = normalize(spec, overrides)
    if ranks == 1:
        return {}
    rules = {
        pattern: Rule(style, "default", MEANINGS.get(style, "The model's own plan"))
        for pattern, style in spec.default_rules.items()
    }
    for pattern, why in spec.unsplittable_blocks.items():
        if spec.kinds[pattern] == "embedding":
            rules[pattern] = Rule("replicate", "auto", f"It stays whole because {why}")
    for block in dict.fromkeys(valid_layouts.block_of(spec, pattern) for pattern in (*rules, *spec.inferred, *wanted)):
        rules |= _resolve_block(spec, block, ranks, wanted)
    rules |= _resolve_tied_weights(spec, rules, wanted)
    return rules | whole_weights.rules_for(spec, rules)


def normalize(spec: ModelSpec, overrides: Styles) -> Styles:
    """Validate the overrides, and expand each key to the full patterns that end with it. `model.` is optional."""
    wanted: Styles = {}
    for key, style in overrides.items():
        ending = "." + key.removeprefix("model.")
        matches = [key] if key in spec.kinds else [name for name in spec.kinds if f".{name}".endswith(ending)]
        matches = [pattern for pattern in matches if pattern in spec.default_rules] or matches
        if not matches:
            modules = (pattern for pattern, kind in spec.kinds.items() if kind != "parameter")
            raise BadInput(f"The pattern {key!r} matches nothing in {spec.name}.", nearest(key, modules))
        if style not in ALL_PARALLEL_STYLES:
            raise BadInput(f"There is no parallel style {style!r}.", nearest(style, ALL_PARALLEL_STYLES))
        wanted |= dict.fromkeys(matches, style)
    return wanted


def _resolve_block(spec: ModelSpec, block: str, ranks: int, wanted: Styles) -> Rules:
    """Return the rules for one block that the user set, or that differ from the model's default."""
    default = valid_layouts.open_styles(spec, spec.default_rules, block)
    block_overrides = {
        pattern: style for pattern, style in wanted.items() if valid_layouts.block_of(spec, pattern) == block
    }
    layouts = valid_layouts.layouts_for(spec, block, ranks)
    usable = [layout for layout in layouts if not layout.obstacle]
    obstacle = next((layout.obstacle for layout in layouts if layout.obstacle), "")
    closed = {pattern: valid_layouts.closed_style(spec, pattern, style) for pattern, style in default.items()}
    fallback = valid_layouts.Layout(closed, f"{obstacle}, so every rank works on the whole output of each weight")

    # Apply the user's rules on top of the planner's own choice. If the result is invalid, suggest a fix instead of
    # silently switching to another layout.
    # A layout that the model's own plan lacks gives way to overrides that are right without it.
    if not valid_layouts.open_styles(spec, block_overrides, block) and block_overrides:
        usable = [layout for layout in usable if not layout.is_inferred]
    base = (usable or [fallback])[0]
    styles = base.styles | block_overrides
    # Use local_kv_groups exactly when k_proj is unit_colwise.
    if f"{block}.k_proj" in block_overrides and block not in block_overrides:
        if styles.get(block) == valid_layouts.LOCAL_GROUPS:
            del styles[block]
        model_handles_it = default.get(f"{block}.k_proj") == "unit_colwise"
        if styles[f"{block}.k_proj"] == "unit_colwise" and not model_handles_it:
            styles[block] = valid_layouts.LOCAL_GROUPS
    if valid_layouts.open_styles(spec, styles, block) not in [{}, *(layout.styles for layout in usable)]:
        fixes = [layout.styles for layout in usable if block_overrides.items() <= layout.styles.items()]
        all_closed = {pattern: valid_layouts.closed_style(spec, pattern, style) for pattern, style in styles.items()}
        fix = fixes[0] if fixes else all_closed
        if not fixes and block not in block_overrides and styles.get(block) == valid_layouts.LOCAL_GROUPS:
            del fix[block]
        changes = {pattern: style for pattern, style in fix.items() if styles.get(pattern) != style}
        raise WrongOutput(_why_wrong(spec, block, layouts, block_overrides, changes), changes)
    reason = base.reason or "Required by unit_colwise"
    return {
        pattern: Rule(style, "user", "Your override") if pattern in block_overrides else Rule(style, "auto", reason)
        for pattern, style in styles.items()
        if pattern in block_overrides or style != spec.default_rules.get(pattern)
    }


def _why_wrong(
    spec: ModelSpec, block: str, layouts: list[valid_layouts.Layout], overrides: Styles, changes: Styles
) -> str:
    """Say why a block's overrides are in no usable layout. `changes` are the rules that would put that right."""
    for pattern, style in valid_layouts.open_styles(spec, overrides, block).items():
        having_it = [layout for layout in layouts if layout.styles.get(pattern) == style]
        if not having_it:
            why = _WHY_MISPLACED.get(style, "{style} is not known to be right for {name}")
            return why.format(style=style, name=_short(pattern))
        if all(layout.obstacle for layout in having_it):
            return having_it[0].obstacle
    if others := [_short(pattern) for pattern in changes if pattern not in overrides]:
        return f"{', '.join(map(_short, overrides))} would not match the sharding of {', '.join(others)}"
    obstacles = (layout.obstacle for layout in layouts if layout.obstacle)
    return next(obstacles, f"in {block}, one weight's sharding does not match the next one's")


def _short(pattern: str) -> str:
    return pattern.rpartition(".")[2]


def _resolve_tied_weights(spec: ModelSpec, rules: Rules, wanted: Styles) -> Rules:
    """Replicate a tied embedding and `lm_head` that are sharded differently, or raise if the user set either."""
    if not spec.tied:
        return {}
    styles = {pattern: rules[pattern].style if pattern in rules else "replicate" for pattern in spec.tied}
    if any(set(styles.values()) <= set(compatible) for compatible in (valid_layouts.WHOLE, _ROW_SPLITS)):
        return {}
    why = f"{' and '.join(spec.tied)} are tied, so they must be sharded the same way"
    fix = {pattern: "replicate" for pattern, style in styles.items() if style not in valid_layouts.WHOLE}
    if wanted.keys() & styles.keys():
        raise WrongOutput(why, fix)
    return {pattern: Rule("replicate", "auto", why) for pattern in fix}
