"""Lists the rules of the tp_plan that differ from the model's own: the user's overrides and the planner's repairs."""

from textual.content import Content

from tpuchat.client.engine_state import EngineState
from tpuchat.protocol.records import Rule
from tpuchat.text import plural
from tpuchat.tui.paint import MUTED, clickable, plain, section, spread

_KINDS = {"user": ("override", "$text-warning"), "auto": ("repair", "$text-secondary")}
_OPEN_SHARDING = "app.show_page('sharding')"


def counts(engine: EngineState) -> Content:
    """Count them, as in "1 override, 2 repairs". The result is empty if there are none."""
    sources = [rule.source for _, rule in _changed_rules(engine)]
    parts = [
        plain(plural(sources.count(source), noun), style)
        for source, (noun, style) in _KINDS.items()
        if source in sources
    ]
    return clickable(Content(", ").join(parts), _OPEN_SHARDING)


def draw(engine: EngineState, width: int) -> list[Content]:
    if not (plan := engine.plan):
        return []
    if plan.tp_size == 1:
        return [section("tp_plan", "not sharded", width)]
    lines = [section("tp_plan", counts(engine).plain or "the model's own", width)]
    for pattern, rule in _changed_rules(engine):
        name, (kind, style) = pattern.rpartition(".")[2], _KINDS[rule.source]
        change = plain(name) + plain(" → ", MUTED) + plain(rule.style)
        lines.append(clickable(spread(change, plain(kind, style), width), _OPEN_SHARDING))
    return lines


def _changed_rules(engine: EngineState) -> list[tuple[str, Rule]]:
    rules = engine.plan.rules if engine.plan else {}
    return [(pattern, rule) for source in _KINDS for pattern, rule in rules.items() if rule.source == source]
