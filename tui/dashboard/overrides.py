"""Lists the rules of the tp_plan that differ from the model's own: the user's overrides and the planner's repairs."""

from collections import Counter
from typing import Final

from textual.content import Content

from tpuchat.protocol.records import Plan
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, clickable, plain, section, spread

SOURCES = {  # The word and the style for each place that a rule can come from.
    "user": ("override", "$text-warning"),
    "auto": ("repair", "$text-secondary"),
    "default": ("default", MUTED),
}
_CHANGES: Final = ("user", "auto")
OPEN_SHARDING = "app.show_page('sharding')"


def short_name(pattern: str) -> str:
    """Name a pattern within its layer, as in `self_attn.k_proj`."""
    return pattern.rpartition(".*.")[2].removeprefix("model.")


def counts(plan: Plan) -> Content:
    """Count them, as in "1 override, 2 repairs". The result is empty if there are none."""
    numbers = Counter(rule.source for rule in plan.rules.values())
    found = [(numbers[source], *SOURCES[source]) for source in _CHANGES if numbers[source]]
    return plain(", ").join(plain(plural(number, noun), style) for number, noun, style in found)


def draw(plan: Plan | None, width: int) -> list[Content]:
    if not plan:
        return []
    if plan.tp_size == 1:
        return [section("tp_plan", "not sharded", width)]
    lines = [section("tp_plan", counts(plan).plain or "the model's own", width)]
    for source in _CHANGES:
        for pattern, rule in plan.rules.items():
            if rule.source == source:
                lines.append(clickable(_row(pattern, plan, width), OPEN_SHARDING))
    return lines


def _row(pattern: str, plan: Plan, width: int) -> Content:
    """Name the weight by its last part alone, unless another pattern ends in the same one."""
    rule, name = plan.rules[pattern], pattern.rpartition(".")[2]
    if sum(other.endswith(f".{name}") for other in plan.rules) > 1:
        name = short_name(pattern)
    return spread(plain(name) + plain(" → ", MUTED) + plain(rule.style), plain(*SOURCES[rule.source]), width)
