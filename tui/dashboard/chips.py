"""Draws the chips as tiles in the shape of their topology, or as a row for each host if there are many."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from textual.content import Content

from tpuchat import text
from tpuchat.client.engine_state import EngineState
from tpuchat.protocol.messages import Phase, Placed
from tpuchat.protocol.records import Hardware, RankReading
from tpuchat.session.wording import describe_hardware
from tpuchat.tui.paint import MUTED, bar, chip_colour, fit, plain, section, side_by_side, sparkline, spread, stacked_bar

_MOST_TILES = 8
_HOSTS_PER_COLUMN = 8
_NARROWEST_TILE, _WIDEST_TILE = 19, 48
_NARROWEST_HOST_ROW = 38
_SPINNER = "◐◓◑◒"
_ACTIVITIES = {
    Phase.STARTING: "starting",
    Phase.DOWNLOADING: "waiting",
    Phase.LOADING: "loading",
    Phase.WARMING_UP: "warming up",
    Phase.PREFILL: "prefill",
    Phase.DECODE: "decode",
    Phase.INSPECTING: "inspecting",
}


@dataclass(frozen=True)
class _Chip:
    name: str
    rank: int | None  # None if the model does not run on it.
    reading: RankReading | None


def draw(engine: EngineState, width: int, detailed: bool = False) -> list[Content]:
    """Draw the whole section. With `detailed`, each tile lists its own figures, and otherwise one legend does."""
    if not (placed := engine.placed):
        return [section("Chips", "", width), plain("Not known" if engine.problem else "Looking for them…", MUTED)]
    heading = section("Chips", describe_hardware(placed.hardware), width)
    chips = _chips(placed, engine.ranks)
    if _is_summed_up(placed):
        return [heading, *_host_rows(engine, placed, width), *_legend(engine.ranks, width)]
    grid = _arrange(chips, placed.hardware.topology, max_columns=max(width // _NARROWEST_TILE, 1))
    tile_width = min(width // len(grid[0]), _WIDEST_TILE)
    rows = (side_by_side([(_tile(engine, chip, tile_width, detailed), tile_width) for chip in row]) for row in grid)
    return [heading, *(line for row in rows for line in row), *([] if detailed else _legend(engine.ranks, width))]


def least_width(engine: EngineState) -> int:
    """Return the width that the section needs in order to be at most two tiles, or eight hosts, high."""
    if not (placed := engine.placed):
        return 0
    if _is_summed_up(placed):
        return _NARROWEST_HOST_ROW * math.ceil(placed.hardware.hosts / _HOSTS_PER_COLUMN)
    return _NARROWEST_TILE * math.ceil(len(_chips(placed, [])) / 2)


def _is_summed_up(placed: Placed) -> bool:
    return placed.hardware.hosts > 1 or len(_chips(placed, [])) > _MOST_TILES


def _chips(placed: Placed, readings: list[RankReading]) -> list[_Chip]:
    """List this host's chips. On a CPU each rank stands for one."""
    hardware, by_rank = placed.hardware, {reading.rank: reading for reading in readings}
    rank_of = {number: rank for rank, number in enumerate(placed.chips)}
    if hardware.device == "cpu":
        names = {rank: f"rank {rank}" for rank in rank_of} if len(rank_of) > 1 else {0: "CPU"}
    else:
        noun = "GPU" if hardware.device == "cuda" else "chip"
        names = {number: f"{noun} {number}" for number in hardware.chip_numbers or range(hardware.count)}
    return [_Chip(name, rank_of.get(number), by_rank.get(rank_of.get(number, -1))) for number, name in names.items()]


def _arrange(chips: list[_Chip], topology: str, max_columns: int) -> list[list[_Chip]]:
    """Arrange the chips in rows along the topology's first axis. Transpose a tall grid if there is room for that."""
    axes = [int(length) for length in topology.split("x") if length not in ("", "1")]
    across = min(axes[0] if axes else 2, max_columns)
    rows = [chips[start : start + across] for start in range(0, len(chips), across)]
    return [chips[start::across] for start in range(across)] if across < len(rows) <= max_columns else rows


def _tile(engine: EngineState, chip: _Chip, width: int, detailed: bool) -> list[Content]:
    assert engine.placed
    inner, hardware = width - 4, engine.placed.hardware
    colour = MUTED if chip.rank is None else chip_colour(chip.rank)
    figures: list[Content] = []
    if chip.reading and (memory := _Memory.of(chip.reading, hardware)):
        body = [memory.bar(inner, colour), memory.summary(inner)]
        figures = [spread(label, plain(size), inner) for label, size in _figures(chip.reading, colour)]
    else:
        body = [plain("·" * inner, MUTED), plain(f"{text.size(hardware.memory_bytes)} in all", MUTED)]
    if detailed:  # Every tile of a row needs the same height.
        height = max((len(list(_figures(reading, colour))) for reading in engine.ranks), default=0)
        body += [*figures, *[Content("")] * (height - len(figures))]

    if chip.rank is None and engine.placed.plan:
        state = plain("not used", MUTED)
    else:
        state = _state(engine, [chip.reading] if chip.reading else [])
    activity = plain(_recent_activity(engine, chip.rank, inner - state.cell_length - 3), colour)
    rank = (
        plain(f"rank {chip.rank}", MUTED) if chip.rank is not None and _ranks_are_offset(engine.placed) else plain("")
    )
    edge = plain("│", colour)
    return [
        _border("╭╮", plain(chip.name, f"bold {colour}"), rank, width, colour),
        *(Content.assemble(edge, " ", fit(line, inner), " ", edge) for line in body),
        _border("╰╯", state, activity, width, colour),
    ]


def _ranks_are_offset(placed: Placed) -> bool:
    """Return whether the ranks are numbered differently from the chips that they run on."""
    return placed.chips != list(range(len(placed.chips)))


def _border(corners: str, left: Content, right: Content, width: int, colour: str) -> Content:
    left, right = left.truncate(max(width - 4, 1), ellipsis=True).pad(1, 1), right.pad(1, 1) if right else right
    if left.cell_length + right.cell_length > width - 2:
        right = Content("")
    rule = "─" * (width - 2 - left.cell_length - right.cell_length)
    return Content.assemble((corners[0], colour), left, (rule, colour), right, (corners[1], colour))


def _state(engine: EngineState, readings: Sequence[RankReading]) -> Content:
    """Say in a word what these ranks are doing. Ranks work in step, so the engine's phase holds for all of them."""
    if in_trouble := next((reading for reading in readings if reading.trouble), None):
        return plain(f"✗ {in_trouble.state}", "bold $text-error")
    if engine.problem:
        return plain("✗ stopped", "$text-error")
    if engine.silent_s:
        return plain("? no answer", "$text-error")
    spinner = _SPINNER[int(2 * time.monotonic()) % len(_SPINNER)]
    if engine.is_held_by_a_compile or any(reading.compiling for reading in readings):
        return plain(f"{spinner} compiling", "$text-warning")
    if activity := _ACTIVITIES.get(engine.progress.phase):
        return plain(f"{spinner} {activity}", "$text-success" if engine.loaded else "$text-primary")
    return plain("○ idle", MUTED)


def _recent_activity(engine: EngineState, rank: int | None, seconds: int) -> str:
    """Draw how many steps of the model a rank has run in each of the last seconds. Empty if it has run none."""
    counts = [reading.steps for readings in engine.recent_ranks for reading in readings if reading.rank == rank]
    steps = [max(later - earlier, 0) for earlier, later in pairwise(counts)][-seconds:] if seconds > 0 else []
    return sparkline(steps, seconds) if any(steps) else ""


def _host_rows(engine: EngineState, placed: Placed, width: int) -> list[Content]:
    """Draw a row for each host, with a mark for each of its ranks and the memory of its fullest chip."""
    hosts, per_host = placed.hardware.hosts, len(placed.chips) or placed.hardware.count
    columns = max(min(width // _NARROWEST_HOST_ROW, math.ceil(hosts / _HOSTS_PER_COLUMN)), 1)
    row_width, rows = (width + 1) // columns - 1, []
    for host in range(hosts):
        readings = [reading for reading in engine.ranks if reading.rank // per_host == host]
        in_trouble = {reading.rank for reading in readings if reading.trouble}
        marks = [
            ("✗", "bold $text-error") if rank in in_trouble else ("■", chip_colour(rank) if readings else MUTED)
            for rank in range(host * per_host, (host + 1) * per_host)
        ]
        name = plain(f"host {host}".ljust(8), "bold") + Content.assemble(*marks, " ")
        state = fit(_state(engine, readings), 12)
        bar_width = row_width - name.cell_length - state.cell_length - 1
        memories = [memory for reading in readings if (memory := _Memory.of(reading, placed.hardware))]
        fullest = max(memories, key=lambda memory: memory.used, default=None)
        memory_bar = fullest.bar(bar_width, "$text-primary") if fullest else plain("·" * bar_width, MUTED)
        rows.append(name + memory_bar + plain(" ") + state)
    height = math.ceil(hosts / columns)
    return side_by_side([(rows[start : start + height], row_width) for start in range(0, hosts, height)], gap=1)


def _legend(readings: list[RankReading], width: int) -> list[Content]:
    """Name the parts of the bars, with their sizes on the fullest chip."""
    if not readings:
        return []
    fullest = max(readings, key=lambda reading: reading.used_bytes or reading.weight_bytes or 0)
    items = [label + plain(f" {size}") for label, size in _figures(fullest, "")]
    if items and len(readings) > 1:
        items.insert(0, plain("Fullest chip:", MUTED))
    lines: list[Content] = []
    for item in items:
        if lines and lines[-1].cell_length + item.cell_length + 2 <= width:
            lines[-1] += plain("  ") + item
        else:
            lines.append(item)
    return lines


def _figures(reading: RankReading, colour: str) -> Iterator[tuple[Content, str]]:
    """Yield a label and a value for each reading that is available."""
    for name, mark, size in _parts(reading):
        yield plain(mark, colour) + plain(f" {name}", MUTED), text.size(size)
    if reading.duty_cycle is not None:
        yield plain("duty cycle", MUTED), f"{reading.duty_cycle:.0%}"


def _parts(reading: RankReading) -> list[tuple[str, str, int]]:
    """Return the name, the bar's character and the size of each part of a rank's memory that is known."""
    weights, cache = reading.weight_bytes, reading.cache_bytes
    other = None if reading.used_bytes is None else max(reading.used_bytes - (weights or 0) - (cache or 0), 0)
    parts = [("weights", "█", weights), ("KV cache", "▓", cache), ("other", "░", other)]
    return [(name, mark, size) for name, mark, size in parts if size]


@dataclass(frozen=True)
class _Memory:
    parts: list[tuple[str, str, int]]
    total: int

    @classmethod
    def of(cls, reading: RankReading, hardware: Hardware) -> "_Memory | None":
        parts = _parts(reading)
        return cls(parts, reading.total_bytes or hardware.memory_bytes) if parts else None

    @property
    def used(self) -> int:
        return sum(size for *_, size in self.parts)

    def bar(self, width: int, colour: str) -> Content:
        if 2 * self.used * width < self.total:  # No part would get a cell, so draw their sum in eighths of one.
            return bar(self.used / self.total, width, colour)
        return stacked_bar(((size, mark, colour) for _, mark, size in self.parts), self.total, width)

    def summary(self, width: int) -> Content:
        used, share = plain(text.size(self.used)), self.used / self.total
        percent = plain(text.percent(share), MUTED)
        in_full = used + plain(f" of {text.size(self.total)}", MUTED)
        return spread(in_full if in_full.cell_length + percent.cell_length < width else used, percent, width)
