"""The words, rows and memory bars of the Sharding screen."""

from collections.abc import Sequence

from textual.content import Content

from tpuchat import text
from tpuchat.protocol.parallel_styles import meaning
from tpuchat.protocol.records import Cut, Plan
from tpuchat.session.plan_draft import PlanDraft
from tpuchat.tui.dashboard.overrides import SOURCES, short_name
from tpuchat.tui.paint import MUTED, bar, chip_colour, columns, key_values, plain, stacked_bar

_ORIGINS = {"default": "This is the model's default.", "auto": "A repair by tpuchat:", "user": "This is your override."}
_LEAST_SHARE_TO_SEE = 0.1  # Below this share of a chip's memory, the bars are magnified.
_WIDE = 116


def describe_rules(styles: dict[str, str]) -> str:
    return ", ".join(f"{short_name(pattern)}={style}" for pattern, style in styles.items())


def most_telling(plan: Plan) -> str:
    """Return the pattern to draw first: an override, or else a repair, or else a weight of the layers."""
    order = ["user", "auto", "default"]
    drawable = [pattern for pattern, cut in plan.cuts.items() if pattern in plan.rules and cut.shape]
    first = next(iter(plan.cuts), "")
    return min(drawable, key=lambda one: (order.index(plan.rules[one].source), "*" not in one), default=first)


def column_titles(width: int) -> Content:
    whole = ["Shape"] if width >= _WIDE else []
    return columns(["Weight", "Style", "Rule", *whole, "Per chip", "   Memory"], _widths(width)).stylize(MUTED)


def rows(plan: Plan, width: int) -> list[Content]:
    """Return a row for each of the plan's cuts."""
    names = [short_name(pattern) for pattern in plan.cuts]
    widths, largest = _widths(width), max((cut.bytes_per_rank for cut in plan.cuts.values()), default=0) or 1
    lines = []
    for name, (pattern, cut) in zip(names, plan.cuts.items(), strict=True):
        rule = plan.rules.get(pattern)
        size = rule.bytes_per_rank if rule else cut.bytes_per_rank
        shard = text.shape(rule.shard_shape if rule and rule.shard_shape else _shard_shape(cut))
        memory = plain(f"{text.size(size) if size else 'tied' if cut.shape else '':>9}")
        cells = [
            plain(name if names.count(name) == 1 else pattern.removeprefix("model.")),
            plain(rule.style) if rule else plain("whole", MUTED),
            plain(*SOURCES[rule.source]) if rule else plain("none", MUTED),
        ]
        if width >= _WIDE:
            share = bar(size / largest, widths[-1] - 12) if size else plain("")
            cells += [plain(text.shape(cut.shape), MUTED), plain(shard), memory + plain(" ") + share]
        else:
            cells += [plain(shard), memory]
        lines.append(columns(cells, widths))
    return lines


def notes(plan: Plan, pattern: str) -> list[Content]:
    """Return paragraphs that say what a pattern's style does, and where its rule comes from."""
    if rule := plan.rules.get(pattern):
        origin = plain(_ORIGINS[rule.source], SOURCES[rule.source][1])
        reason = rule.reason[0].lower() + rule.reason[1:] if rule.source == "auto" and rule.reason else ""
        paragraphs = [plain(meaning(rule.style)), origin + plain(f" {reason}." if reason else "")]
    elif plan.tp_size == 1:
        advice = "Press → to plan for more chips." if len(plan.valid_tp_sizes) > 1 else "It cannot use more here."
        paragraphs = [plain("One chip holds every weight whole, so it needs no rules."), plain(advice, "$text-primary")]
        if plan.overrides:
            paragraphs.append(
                plain(f"Your {text.plural(len(plan.overrides), 'override')} would apply on more chips.", MUTED)
            )
    else:
        paragraphs = [plain("No rule covers this weight, so every chip holds all of it.")]
    return paragraphs


def facts(plan: Plan, pattern: str) -> list[Content]:
    """Return a line each for a weight's full pattern, its size, and a chip's share of it."""
    cut, found = plan.cuts[pattern], [("Pattern", pattern)]
    if cut.bytes:
        found.append(("In all", text.size(cut.bytes) + (f", in {cut.layers} layers" if cut.layers > 1 else "")))
        found.append(("On rank 0", f"{text.size(cut.bytes_per_rank)}, or {cut.bytes_per_rank / cut.bytes:.0%} of it"))
    elif cut.shape:
        found.append(("Memory", "none, as it is tied to the embedding"))
    return key_values(found)


def obstacle(draft: PlanDraft) -> tuple[str, str] | None:
    """Return why the draft could not be loaded, and what to do about it."""
    plan, refusal = draft.plan, draft.refusal
    if plan and refusal and refusal.problem:
        fix = refusal.problem.fix if draft.tp == plan.tp_size else ""  # For a count of chips, it names a flag.
        if refusal.nearest_rules:
            fix = f"Press f for the nearest valid choice: {describe_rules(refusal.nearest_rules)}."
        return refusal.problem.cause, f"{fix} Press Delete to undo the change.".strip()
    if plan and not plan.fits:
        needed, available = text.size(plan.needed_bytes), text.size(plan.memory_bytes)
        return f"Each chip would need {needed} with its working memory, and has {available}.", plan.advice
    return None


def memory_title(plans: Sequence[Plan]) -> Content:
    title = plain("Memory per chip  ", "bold") + plain("█ weights + ▓ KV cache", f"not bold {MUTED}")
    if len(dtypes := dict.fromkeys(plan.dtype for plan in plans)) > 1:
        title += plain(f"  {' → '.join(dtypes)}", "$text-warning")
    if plans and (scale := _scale(plans)) < max(plan.memory_bytes for plan in plans):
        title += plain(f"  a full bar is {text.size(scale)}", f"not bold {MUTED}")
    return title


def memory(plans: Sequence[tuple[str, Plan]], width: int, most_rows: int) -> list[Content]:
    """Draw labelled plans to one scale: a bar for each chip if there is room, or else one for the fullest chip."""
    scale, lines = _scale([plan for _, plan in plans]), []
    each_chip = sum(plan.tp_size for _, plan in plans) <= most_rows
    for label, plan in plans:
        for rank in range(plan.tp_size if each_chip else 1):  # Rank 0 is the fullest.
            weights, cache = plan.weight_bytes_per_rank[rank], plan.cache_bytes_per_rank[rank] * plan.cache_copies
            chips = plain(f"rank {rank}", chip_colour(rank)) if each_chip else plain(text.plural(plan.tp_size, "chip"))
            left = columns((plain("" if rank else label, "bold"), chips), (8, 9))
            figures = plain(f" {text.size(weights):>8} + {text.size(cache):>8}", "" if plan.fits else "$text-error")
            figures += plain(f" of {text.size(plan.memory_bytes):>8}", MUTED)
            if width >= _WIDE:
                figures += plain(f"{'' if rank else f'{plan.context:,} tokens':>16}", MUTED)
            colour = chip_colour(rank) if plan.fits else "$text-error"
            parts = [(weights, "█", colour), (cache, "▓", colour)]
            room = width - left.cell_length - figures.cell_length
            lines.append(left + (stacked_bar(parts, scale, room) if room >= 4 else plain("")) + figures)
    return lines


def _scale(plans: Sequence[Plan]) -> int:
    """Return how many bytes the full width of a bar stands for."""
    used = max(plan.weight_bytes_per_rank[0] + plan.cache_bytes_per_rank[0] * plan.cache_copies for plan in plans)
    available = max(plan.memory_bytes for plan in plans)
    return max(used, available) if used >= _LEAST_SHARE_TO_SEE * available else max(used, 1)


def _shard_shape(cut: Cut) -> list[int]:
    return [cut.sizes[0] if axis == cut.axis else size for axis, size in enumerate(cut.shape)]


def _widths(width: int) -> tuple[int, ...]:
    if width >= _WIDE:
        return 27, 32, 10, 15, 15, width - 99
    if width >= 72:
        return width - 55, 22, 9, 14, 10
    if width >= 48:
        return width - 31, 22, 10
    return width // 2, width - width // 2
