"""`/compare` with a file of prompts."""

import pytest

from tests.support.driving import saved_replies
from tests.support.piloting import using
from tpuchat.protocol.messages import Phase


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my prompts").write_text('{"system": "w20", "prompt": "w10"}\n{"prompt": "w9"}\n{"prompt": "w11"}')


async def test_the_differences_are_listed_and_the_chat_is_untouched(warm):
    async with using(**warm) as user:
        await user.say("w9")
        settings, replies = user.session.settings, saved_replies()
        await user.enter('/compare system=w20 prompts="my prompts"')
        await user.sees("3 prompts: 2 different, 1 the same", "› line 2 differs at token", "> w9", "system=w20", "Back")
        assert "line 1" not in user.screen
        await user.press("down", "d")
        await user.sees("line 1 same w10", "› line 3", "> w11")
        await user.press("escape")
        assert user.app.screen is user.chat
        assert (user.session.settings, saved_replies()) == (settings, replies)
        assert len(user.session.conversation.messages) == 2


async def test_escape_stops_the_second_side_and_brings_the_settings_back(warm):
    async with using(**warm) as user:
        settings, engine = user.session.settings, (await user.session.ready()).options
        await user.enter('/compare "my prompts" max_new_tokens=16000')
        await user.sees("Side 2 of 2, prompt 1 of 3")
        await user.press("ctrl+n")
        await user.sees("The comparison is still running")
        user.app.clear_notifications()
        await user.press("escape")
        await user.sees("The comparison was stopped")
        await user.until(lambda: user.session.engine.progress.phase is Phase.IDLE)
        assert (user.session.settings, user.session.engine.loaded.options) == (settings, engine)

        await user.enter('/compare "my prompts" model=./nowhere')
        await user.sees("nowhere", "Enter send")
        assert user.session.settings == settings
