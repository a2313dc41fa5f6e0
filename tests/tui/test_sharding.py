"""The Sharding screen."""

import pytest
from msgspec.structs import replace

from tests.support import tiny
from tests.support.piloting import using
from tpuchat import paths
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Cut, Problem
from tpuchat.tui import plan_text
from tpuchat.tui.paint import chip_colour
from tpuchat.tui.widgets.cut_picture import draw

COLUMNS = Cut(kind="linear", shape=[250, 48], axis=0, sizes=[63, 63, 63, 61])
CUTS = {
    "columns": (COLUMNS, ["48 inputs → 250 outputs", "rank 0 rank 1 rank 2 rank 3", "63 columns 61 columns"]),
    "rows": (replace(COLUMNS, axis=1, sizes=[12] * 4), ["rank 0: 12 rows rank 1: 12 rows"]),
    "vocabulary": (replace(COLUMNS, kind="embedding"), ["250 tokens", "rank 3: 61 rows"]),
    "replicated": (replace(COLUMNS, axis=None, sizes=[]), ["rank 3 rank 2 rank 1", "ranks 0-3 each holds all of it"]),
    "repeated heads": (
        Cut(kind="linear", shape=[32, 48], axis=0, sizes=[16, 16], head_size=16, holds_kv_heads=True),
        ["ranks 0-1 ranks 2-3", "KV head 0 KV head 1"],
    ),
    "packed experts": (
        Cut(kind="experts", shape=[8, 96, 48], axis=1, sizes=[24] * 4, packed=True),
        ["Each of 8 experts", "─ gate ─", "─ up ─", "rank 3 rank 0", "12 12"],
    ),
    "packed rows": (
        Cut(kind="experts", shape=[8, 48, 96], axis=2, sizes=[24] * 4, packed=True),
        ["gate rank 0: 12 rows", "up rank 0: 12 rows"],
    ),
}


@pytest.mark.parametrize(("cut", "words"), CUTS.values(), ids=CUTS)
def test_a_cut_has_every_chips_colour_and_reads_without_it(cut, words):
    lines = draw(cut, 4, 64, 10)
    text = " ".join(" ".join(line.plain for line in lines).split())
    assert [word for word in words if word not in text] == []
    colours = {span.style.split()[-1] for line in lines for span in line.spans}
    assert colours >= {chip_colour(rank) for rank in range(4)}
    many = replace(cut, sizes=[2] * 64 if cut.sizes else [])
    for width, height in ((8, 2), (12, 3), (31, 7)):
        for lines in (draw(cut, 4, width, height), draw(many, 64, width, height)):
            assert len(lines) <= height
            assert max(line.cell_length for line in lines) <= width


async def test_a_draft_is_edited_with_keys_and_the_mouse_and_a_failed_apply_is_shown(warm, monkeypatch):
    async with using(**warm) as user:
        await user.sees("Ready")
        await user.press("f6")
        await user.sees("Running this plan", "all of it")
        await user.press("right")
        await user.sees("2 × CPU", "─ self_attn.q_proj ─")
        await user.pilot.click(offset=(user.screen.splitlines()[1].index(" 4 ") + 1, 1))
        await user.sees(
            "Predicted", "3 repairs", "k_proj unit_colwise repair", "ranks 0-1", "Before 1 chip", "After 4 chips"
        )
        await user.press("enter")
        await user.sees("✗ colwise 4 heads and 2 KV heads do not divide")
        await user.press("down", "enter", "f")  # Enter does not take a style that is refused.
        await user.sees("k_proj colwise_gather_output override", "o_proj rowwise_split_input override")
        await user.press("delete")
        await user.sees("k_proj unit_colwise repair", "o_proj rowwise default")
        await user.press("o", *"k_proj=colwise", "enter")  # The refusal takes rows from the list.
        await user.sees("would give wrong output", "k_proj unit_colwise repair")
        await user.press("delete")

        async def fail(_):
            raise Failure("Its disk is on fire.")

        monkeypatch.setattr(user.session, "change", fail)
        await user.press("a")
        await user.sees("The plan was not applied. Its disk is on fire.")

        plan = replace(user.session.engine.loaded.plan, memory_bytes=1000, cache_bytes_per_rank=[100])
        plans = [("", replace(plan, weight_bytes_per_rank=[size])) for size in (800, 200)]
        bars = [line.plain for line in plan_text.memory(plans, 98, most_rows=0)]
        assert [(bar.count("█"), bar.count("▓"), bar.count("·")) for bar in bars] == [(40, 5, 5), (10, 5, 35)]

        user.session.engine.apply(m.Failed(Problem("Rank 0 was killed.")))
        await user.pilot.resize_terminal(30, 8)
        await user.press("right", "enter", "delete", "f", "a", "s")
        await user.sees("Not loaded")


@pytest.mark.slow
async def test_a_plan_is_edited_predicted_applied_exported_and_saved(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with using(model=saved("llama")) as user:
        await user.press("f6", "right", "enter", "a", "s", "escape")  # Nothing has loaded yet.
        await user.say("w9")
        await user.press("f6", "right")
        await user.sees("2 × CPU", "Predicted", "self_attn.q_proj colwise default 32×48")
        await user.press("o", *"lm_head=colwise", "enter")
        await user.sees("would give wrong output", "lm_head=colwise_gather_output")
        await user.press("f")
        await user.sees("lm_head colwise_gather_output override")
        await user.press("a")
        await user.sees("Applying the plan", "Progress")
        assert "Predicted" not in user.screen
        await user.sees(
            "2 × CPU in float32, as you chose", "Running this plan", "override 125×48", "Before 1 chip", "After 2 chips"
        )
        await user.press("x", "enter")
        await user.sees("Saved")
        assert "'lm_head': 'colwise_gather_output'" in (tmp_path / "load_sharded.py").read_text()
        await user.press("s")
        await user.sees("Saved this plan")
        assert 'tp = 2\ntp_rules = {lm_head = "colwise_gather_output"}' in paths.config_file().read_text()
        await user.press("escape")
        reply = await user.say("w10")
        assert reply.setup.tp_size == 2
        tiny.assert_greedy(reply, saved("llama"))
