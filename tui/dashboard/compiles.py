"""Draws the compiles as a timeline: those that are done, the one that is running, and those that are left."""

import time
from typing import NamedTuple

from textual.content import Content

from tpuchat.client.engine_state import EngineState
from tpuchat.protocol.records import Compile
from tpuchat.tui.paint import MUTED, fit, plain, section
from tpuchat.tui.wrapping import wrapped

_NAME_WIDTH = 22
_FIGURES_WIDTH = 12  # As in " 12.3 s miss".
_WIDTH_FOR_CAUSES = 70
_WIDEST_CAUSE = 78


class _Row(NamedTuple):
    mark: str
    name: str
    seconds: float
    outcome: str
    cause: str
    style: str
    needs_attention: bool = False  # If so, its cause is shown in full at any width.


def draw(engine: EngineState, width: int, most_finished: int, most_pending: int) -> list[Content]:
    """Draw the whole section. Each bar begins where the one before it ends, and all have the same scale."""
    finished = _finished(engine.compiles)
    earlier, rows = finished[:-most_finished], [*finished[-most_finished:], *_running(engine)]
    lines = [section("Compiles", _summary(engine, finished), width)]
    if earlier:
        lines.append(plain(f"  {len(earlier)} earlier, {sum(row.seconds for row in earlier):.1f} s in all", MUTED))

    free = width - _NAME_WIDTH - _FIGURES_WIDTH
    cause_width = min(free * 3 // 4, _WIDEST_CAUSE) if width >= _WIDTH_FOR_CAUSES else 0
    bar_width = max(free - cause_width, 1)
    cells_per_second, elapsed = bar_width / (sum(row.seconds for row in rows) or 1), 0.0
    for row in rows:
        start, end = round(elapsed * cells_per_second), round((elapsed + row.seconds) * cells_per_second)
        bar = plain(" " * min(start, bar_width - 1) + ("▆" * (end - start) or "╷"), row.style)
        name = fit(plain(f"{row.mark} ", row.style) + plain(row.name), _NAME_WIDTH - 1) + plain(" ")
        line = (
            name + fit(bar, bar_width) + plain(f"{_duration(row.seconds):>7} ") + plain(row.outcome.ljust(4), row.style)
        )
        if row.needs_attention:
            lines += [line, *(part.pad_left(2) for part in wrapped(plain(row.cause, row.style), width - 2))]
        else:
            lines.append(line + fit(plain(f"  {row.cause}", MUTED), cause_width) if cause_width else line)
        elapsed += row.seconds
    return [*lines, *_pending(engine, most_pending)]


def _finished(compiles: list[Compile]) -> list[_Row]:
    """Return a row for each compile. Ranks that compiled the same thing share one, with the time of the slowest."""
    groups: list[list[Compile]] = []
    latest: dict[tuple[str, str, str], list[Compile]] = {}
    for compile in compiles:
        key = (compile.kind, compile.shape, compile.reason)
        if key not in latest or any(other.rank == compile.rank for other in latest[key]):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(compile)
    return [_row_of(group) for group in groups]


def _row_of(group: list[Compile]) -> _Row:
    first, seconds = group[0], max(compile.seconds for compile in group)
    name, is_hit = f"{first.kind} {first.shape}", all(compile.cached for compile in group)
    outcome = "hit" if is_hit else "miss"
    if not first.unexpected:
        return _Row("✓", name, seconds, outcome, first.reason, "$text-success" if is_hit else "$text-primary")
    ranks = ", ".join(map(str, sorted(compile.rank for compile in group)))
    where = f"rank {ranks}" if len(group) == 1 else f"ranks {ranks}"
    return _Row("!", name, seconds, outcome, f"Unexpected, on {where}. {first.reason}", "$text-error", True)


def _running(engine: EngineState) -> list[_Row]:
    if not (running := engine.compiling):
        return []
    cause = f"{running.reason}. Replies go on meanwhile" if running.background else running.reason
    seconds = max(time.time() - running.started_at, 0)
    return [_Row("◐", f"{running.kind} {running.shape}", seconds, "now", cause, "$text-warning", True)]


def _pending(engine: EngineState, most_rows: int) -> list[Content]:
    running = (engine.compiling.kind, engine.compiling.shape) if engine.compiling else None
    names = [f"{kind} {shape}" for kind, shape in engine.warm_up.pending if (kind, shape) != running]
    if len(names) > most_rows:
        names[most_rows - 1 :] = [f"{len(names) - most_rows + 1} more to come"]
    return [plain(f"○ {name}", MUTED) for name in names]


def _summary(engine: EngineState, finished: list[_Row]) -> str:
    if left := len(engine.warm_up.pending):
        return f"{len(finished)} done, {left} left"
    if not finished:
        return "" if engine.compiling else "none"
    hits = sum(row.outcome == "hit" for row in finished)
    return f"{len(finished)} took {_duration(sum(row.seconds for row in finished))}, {hits} cached"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 99.95 else f"{seconds:.0f} s"
