"""The chips, the compiles and the overrides, drawn from events of hardware that no test host has."""

import time
from types import SimpleNamespace

import pytest

from tpuchat.client.engine_state import EngineState
from tpuchat.config.settings import Settings
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Compile, Hardware, Plan, Problem, RankReading, Rule
from tpuchat.session.model_names import ModelNames
from tpuchat.tui.dashboard import chips, compiles, overrides
from tpuchat.tui.widgets.startup import Startup
from tpuchat.tui.widgets.status import StatusLine

GIB = 2**30
RULES = {
    "model.layers.*.mlp.up_proj": Rule("colwise", "default", ""),
    "model.layers.*.self_attn.k_proj": Rule("unit_colwise", "auto", ""),
    "model.layers.*.self_attn.v_proj": Rule("unit_colwise", "auto", ""),
    "lm_head": Rule("replicate", "user", ""),
}


def events_of(count=4, topology="2x2", hosts=1, taken=None, **reading):
    """What an engine has sent by the time it has read the weights."""
    taken = list(range(count)) if taken is None else taken
    ranks = len(taken) * hosts
    hardware = Hardware(
        device="tpu",
        name="TPU v6e",
        reason="found",
        count=count,
        hosts=hosts,
        topology=topology,
        memory_bytes=32 * GIB,
        tp_sizes=[ranks],
    )
    plan = Plan(
        model="team/model",
        hardware="",
        dtype="bfloat16",
        context=4096,
        tp_size=ranks,
        reason="",
        valid_tp_sizes=[],
        fits=True,
        max_context=4096,
        memory_bytes=32 * GIB,
        needed_bytes=GIB,
        weight_bytes_per_rank=[GIB],
        cache_bytes_per_rank=[0],
        rules=RULES,
    )
    reading = reading or {"weight_bytes": 16 * GIB, "cache_bytes": 62 * 1024, "used_bytes": 24 * GIB}
    readings = [RankReading(rank=rank, host="far", pid=1, state="idle", **reading) for rank in range(ranks)]
    return [m.Placed(hardware, plan, taken), m.Readings(readings), m.Progress(m.Phase.IDLE)]


def engine_after(*events):
    engine = EngineState()
    for event in events:
        engine.apply(event)
    return engine


def session_of(engine):
    return SimpleNamespace(
        engine=engine,
        conversation=SimpleNamespace(branch=[], reply=None),
        names=ModelNames(list),
        settings=Settings.load({"model": "team/a-model-with-a-very-long-name-Instruct"}),
    )


def compiled(kind, seconds, cached=False, **rest):
    return m.Compiled(Compile(kind=kind, shape="1 × 64", reason=f"Why {kind}", seconds=seconds, cached=cached, **rest))


def text_of(lines):
    return "\n".join(line.plain for line in lines)


def names_in_rows(lines):
    return [[word for word in line.plain.split() if word.isdecimal()] for line in lines if "╭" in line.plain]


@pytest.mark.parametrize(
    ("count", "topology", "width", "rows"),
    [
        (4, "2x2x1", 78, ["01", "23"]),
        (8, "2x4", 40, ["01", "23", "45", "67"]),
        (8, "2x4", 77, ["0246", "1357"]),
        (2, "1x2x1", 40, ["01"]),
    ],
)
def test_tiles_are_laid_out_as_the_topology(count, topology, width, rows):
    assert names_in_rows(chips.draw(engine_after(*events_of(count, topology)), width)) == [list(row) for row in rows]


def test_a_bar_is_in_true_proportion():
    bar = chips.draw(engine_after(*events_of(1, "1x1")), 36)[2].plain
    assert bar == "│ " + "█" * 16 + "░" * 8 + "·" * 8 + " │"  # The 62 KiB of cache get no cell.


def test_readings_that_are_not_available_are_left_out():
    shown = text_of(chips.draw(engine_after(*events_of(weight_bytes=GIB)), 80, detailed=True))
    assert "weights" in shown
    assert not any(word in shown for word in ("cache", "other", "duty", "n/a", " 0 B"))
    assert "duty cycle 50%" in text_of(chips.draw(engine_after(*events_of(duty_cycle=0.5)), 80))


def test_a_model_on_other_chips_than_the_first_is_drawn_on_those():
    lines = chips.draw(engine_after(*events_of(taken=[2, 3])), 60)
    assert lines[4].plain.count("not used") == 2
    assert names_in_rows(lines)[1] == ["2", "0", "3", "1"]  # Each chip, and then its rank.


@pytest.mark.parametrize(("event", "state"), [(m.Restarted(), "starting"), (m.Failed(Problem("Gone")), "stopped")])
def test_the_tiles_outlive_the_ranks_but_their_readings_do_not(event, state):
    shown = text_of(chips.draw(engine_after(*events_of(), event), 40))
    assert (shown.count(state), "█" in shown) == (4, False)


def test_a_tile_shows_the_steps_that_its_rank_has_run():
    readings = [events_of(1, steps=steps)[1] for steps in (0, 0, 70, 80)]
    engine = engine_after(*events_of(1), *readings, m.Progress(m.Phase.DECODE))
    assert chips.draw(engine, 40)[4].plain.split()[2::2] == ["decode", "▁▁█▂"]


def test_64_chips_are_summed_up_by_host_and_a_frozen_rank_stands_out():
    placed, readings, idle = events_of(hosts=16)
    readings.ranks[37] = RankReading(rank=37, host="far", pid=1, state="frozen", trouble="is silent")
    lines = chips.draw(engine_after(placed, readings, idle), 77)
    assert "64 × TPU v6e on 16 hosts" in lines[0].plain
    assert [line.plain.count("host ") for line in lines[1:9]] == [2] * 8
    assert "host 9  ■✗■■" in lines[2].plain
    assert text_of(lines).count("frozen") == 1


def test_the_timeline_shows_durations_outcomes_what_runs_and_what_is_left():
    pending = [("prefill", "1 × 64"), ("verify", "1 × 64"), ("decode", "1 × 128")]
    engine = engine_after(
        m.WarmUp(0, 3, pending),
        compiled("decode", 1),
        compiled("decode", 30, rank=1),
        compiled("prefill", 10, cached=True),
        m.Compiling("verify", "1 × 64", "Why verify", time.time() + 60),
    )
    heading, decode, prefill, verify, cause, left = text_of(compiles.draw(engine, 66, 5, 5)).split("\n")
    assert heading.endswith("2 done, 2 left")
    assert (decode.count("▆"), prefill.count("▆")) == (24, 8)
    assert prefill.index("▆") == decode.rindex("▆") + 1
    assert [line.split()[-1] for line in (decode, prefill, verify)] == ["miss", "hit", "now"]
    assert (cause.strip(), left) == ("Why verify", "○ decode 1 × 128")


def test_an_unexpected_compile_gives_its_cause_at_any_width():
    shown = text_of(compiles.draw(engine_after(compiled("graph", 2, unexpected=True, rank=2)), 40, 5, 5))
    assert "Unexpected, on rank 2. Why graph" in shown


def test_overrides_are_listed_and_stay_in_a_narrow_status_line():
    engine = engine_after(*events_of(), m.Progress(m.Phase.LOADING, "Loading weights", 3, 9))
    assert [line.plain.split() for line in overrides.draw(engine.plan, 40)[1:3]] == [
        ["lm_head", "→", "replicate", "override"],
        ["k_proj", "→", "unit_colwise", "repair"],
    ]
    for width in range(60, 100):
        [line] = StatusLine(session_of(engine)).lay_out(width)
        assert "◐ Loading weights 3/9" in line.plain
        assert "1 override, 2 repairs" in line.plain
        assert line.cell_length == width


def test_the_steps_of_a_start_are_ticked_off_in_order():
    placed, *_ = events_of()
    engine = EngineState()
    marks = []
    for event in (
        m.Progress(m.Phase.STARTING, "Importing torch"),
        m.Placed(placed.hardware),
        placed,
        m.Progress(m.Phase.DOWNLOADING, "Downloading", GIB, 4 * GIB, in_bytes=True),
        m.Progress(m.Phase.WARMING_UP, "Checking"),
    ):
        engine.apply(event)
        lines = Startup(session_of(engine)).lay_out(80)
        marks.append("".join(line.plain[0] for line in lines))
        if getattr(event, "in_bytes", False):
            assert lines[2].plain.endswith("████············ Downloading 1.0 GiB of 4.0 GiB")
    assert marks == ["◐○○○", "✓◐○○", "✓✓◐○", "✓✓◐○", "✓✓✓◐"]


@pytest.mark.parametrize("hardware", [{}, {"count": 8, "topology": "2x4"}, {"hosts": 16}])
def test_no_section_is_wider_than_its_room(hardware):
    engine = engine_after(*events_of(**hardware), compiled("decode", 1), compiled("graph", 0, unexpected=True))
    for width in range(36, 140, 7):
        lines = [*chips.draw(engine, width), *compiles.draw(engine, width, 5, 5), *overrides.draw(engine.plan, width)]
        assert max(line.cell_length for line in lines) <= width


def test_the_compiles_of_64_ranks_do_not_crowd_out_those_of_the_first():
    engine = engine_after(*(compiled(f"kind {kind}", 1, rank=rank) for kind in range(5) for rank in range(64)))
    assert [one.kind for one in engine.compiles if one.rank == 0] == [f"kind {kind}" for kind in range(5)]
    assert len(engine.compiles) == 205
