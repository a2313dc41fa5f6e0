"""The side panel, which shows the chips, the latest reply and the compiles."""

from collections.abc import Iterator

from textual.content import Content

from tpuchat import text
from tpuchat.client.engine_state import EngineState
from tpuchat.protocol.records import Compile, RankReading, Reply
from tpuchat.session.session import Session
from tpuchat.tui.paint import MUTED, bar, heading, key_values, plain, sparkline
from tpuchat.tui.widgets.lines import Lines
from tpuchat.tui.widgets.status import NEARLY_FULL, context_used, latest_reply

UNKNOWN = "not available"
_MAX_COMPILES = 60
_BAR_WIDTH = 40
_MEMORY = (("█", "weights", "$text-primary"), ("▓", "cache", "$text-accent"), ("░", "other", "$text-warning"))


class Panel(Lines):
    """Draws only what the engine has already sent, so a redraw never waits for the engine."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def lay_out(self, width: int) -> list[Content]:
        engine, reply, blank = self._session.engine, latest_reply(self._session), Content("")
        cells = min(width, _BAR_WIDTH)
        lines = [*_chips(engine, cells), blank, *_reply(engine, reply, cells), blank, *_compiles(engine)]
        return [part for line in lines for part in (line.wrap(width) if line.cell_length > width else [line])]


def _chips(engine: EngineState, width: int) -> Iterator[Content]:
    yield heading("Chips")
    if loaded := engine.loaded:
        hardware, used = loaded.hardware, loaded.setup.tp_size
        if hardware.device == "cpu":
            yield plain(f"CPU, {text.plural(used, 'rank')}, {loaded.setup.quantize or loaded.setup.dtype}")
        else:
            total = hardware.count * hardware.hosts
            topology = f" ({hardware.topology}{' per host' if hardware.hosts > 1 else ''})" if hardware.topology else ""
            yield plain(f"{total} × {hardware.name}{topology}, {loaded.setup.quantize or loaded.setup.dtype}")
            yield Content.assemble(("■" * used, "$text-success"), ("□" * (total - used), MUTED), f" {used} in use")
        if loaded.loop == "generate":
            yield plain("Plain generate(), not the static loop", "$text-warning")
        if loaded.swapped_layers is not None:
            yield plain(f"Hub kernels: {text.tally(loaded.swapped_layers)}")
    else:
        yield plain(engine.activity, MUTED)
    if engine.ranks and not engine.problem:
        yield Content("  ").join(plain(mark, style) + plain(f" {label}", MUTED) for mark, label, style in _MEMORY)
        for reading in engine.ranks:
            yield from _rank(reading, width)


def _rank(reading: RankReading, width: int) -> Iterator[Content]:
    """Yield one rank's state, a bar of its memory use, and the size of each part of that bar."""
    state = plain(f"{reading.state} {reading.trouble}".strip(), "bold $text-error" if reading.trouble else "")
    duty_cycle = "n/a" if reading.duty_cycle is None else f"{reading.duty_cycle:.0%}"
    duty = plain(f", duty {duty_cycle}", MUTED)
    yield plain(f"rank {reading.rank} ", "bold") + plain(f"{text.one_line(reading.host, 12)} ", MUTED) + state + duty
    known = (reading.weight_bytes or 0) + (reading.cache_bytes or 0)
    other = None if reading.used_bytes is None else max(reading.used_bytes - known, 0)
    parts = list(zip(_MEMORY, (reading.weight_bytes, reading.cache_bytes, other), strict=True))
    if total := reading.total_bytes:
        cells = width - 12
        runs = ((mark * max(1, round(size / total * cells)), style) for (mark, _, style), size in parts if size)
        yield (Content.assemble(*runs) + plain("·" * cells, MUTED))[:cells] + plain(f" {text.size(total)}")
    else:
        yield plain(f"Memory readings are {UNKNOWN}", MUTED)
    sizes = (
        plain(mark, style) + plain(" n/a" if size is None else f" {text.size(size)}")
        for (mark, _, style), size in parts
    )
    yield Content("  ").join(sizes)


def _reply(engine: EngineState, reply: Reply | None, width: int) -> Iterator[Content]:
    yield heading("Latest reply")
    if reply is None or reply.setup is None:
        yield plain("None yet", MUTED)
        return
    timings = reply.timings
    rows: list[tuple[str, object]] = [("reused", f"{reply.cached_tokens:,} of {len(reply.prompt_token_ids):,} tokens")]
    if reply.finish_reason:
        rows += [
            ("first token", f"{timings.first_token_s:.2f} s"),
            ("  compile", f"{timings.compile_s:.2f} s"),
            ("  prefill", f"{timings.prefill_s:.2f} s"),
            ("bandwidth", UNKNOWN if timings.bandwidth_share is None else f"{timings.bandwidth_share:.0%} in use"),
        ]
    if timings.drafted_tokens:
        rows.append(
            ("drafts", f"{timings.accepted_tokens / timings.drafted_tokens:.0%} of {timings.drafted_tokens} accepted")
        )
    if steps := [seconds for seconds in reply.token_seconds if seconds][1:]:
        rows.append(("slowest", f"{max(steps) * 1000:.0f} ms per token"))
    yield from key_values(rows)
    if steps:
        yield plain(sparkline(steps, width), "$text-secondary")
    context = engine.loaded.setup.context if engine.loaded else reply.setup.context
    share = context_used(reply) / context
    yield (
        plain("context ", MUTED)
        + bar(share, width - 13, "$text-warning" if share > NEARLY_FULL else "$text-success")
        + plain(f" {share:.0%}")
    )
    if share > NEARLY_FULL:
        yield plain(
            f"! Old turns {'are being' if reply.dropped_messages else 'will soon be'} left out", "$text-warning"
        )


def _compiles(engine: EngineState) -> Iterator[Content]:
    warm_up = engine.warm_up
    yield heading("Compiles") + plain(f"  {warm_up.done} of {warm_up.total} shapes" if warm_up.total else "", MUTED)
    if engine.compiling:
        yield plain(f"◐ {engine.compile_activity}", "$text-warning")
        where = ". Replies go on meanwhile" if engine.compiling.background else ""
        yield plain(engine.compiling.reason + where, MUTED)
    elif not engine.compiles:
        yield plain("None", MUTED)
    groups: dict[tuple[object, ...], list[Compile]] = {}  # Ranks that compiled the same thing share one row.
    for compile in engine.compiles[-_MAX_COMPILES:]:
        groups.setdefault((compile.kind, compile.shape, compile.reason, compile.cached), []).append(compile)
    for group in reversed(groups.values()):
        first, seconds = group[0], max(record.seconds for record in group)
        ranks = sorted({record.rank for record in group})
        mark = plain("! unexpected ", "bold $text-error") if first.unexpected else plain("✓ ", "$text-success")
        yield mark + plain(f"{first.kind} {first.shape}  {seconds:.1f} s  {'hit' if first.cached else 'miss'}")
        work = text.plural(first.programs, "XLA program") if first.programs else text.plural(first.graphs, "graph")
        yield plain(f"{first.reason}. {work}, rank {','.join(map(str, ranks))}", MUTED)
