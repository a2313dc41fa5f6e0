"""The Sharding screen."""

import pytest

from tests.support import tiny
from tests.support.piloting import using


@pytest.mark.slow
async def test_a_plan_is_edited_predicted_applied_and_exported(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with using(model=saved("llama")) as user:
        await user.say("w9")
        await user.press("f6", "right")
        await user.sees("2 × CPU, predicted", "self_attn.q_proj colwise default 32×48")
        await user.press("n", *"lm_head=colwise", "enter")
        await user.sees("would give wrong output", "lm_head=colwise_gather_output")
        await user.press("f")
        await user.sees("lm_head colwise_gather_output user")
        await user.press("a")
        await user.sees("2 × CPU, as loaded", "lm_head colwise_gather_output user 125×48")
        await user.press("x", "enter")
        await user.sees("Saved")
        assert "'lm_head': 'colwise_gather_output'" in (tmp_path / "load_sharded.py").read_text()
        await user.press("escape")
        reply = await user.say("w10")
        assert reply.setup.tp_size == 2
        tiny.assert_greedy(reply, saved("llama"))
