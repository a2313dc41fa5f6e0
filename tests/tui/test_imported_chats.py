"""A chat that was read from a file, in the app."""

import json

from tests.support.piloting import using
from tpuchat.protocol.records import Turn
from tpuchat.tui.widgets.message import MessageView


async def test_imported_reasoning_is_shown_without_figures_and_is_saved(warm, tmp_path):
    async with using(**warm, turns=[Turn("user", "Sum?"), Turn("assistant", "Four.", "two and two")]) as user:
        await user.sees("▸ Reasoning, 3 words", "Four.")
        assert user.chat.query(MessageView).last().lay_out(60)[-1].plain.strip() == "Four."
        await user.press("ctrl+t")
        await user.sees("two and two")
        await user.enter(f'/save "{tmp_path / "X.JSON"}"')
        await user.until((tmp_path / "X.JSON").exists)
    assert json.loads((tmp_path / "X.JSON").read_text())["tree"][1]["reply"]["reasoning"] == "two and two"
