"""The Settings screen."""

from tests.support.piloting import using


async def test_a_setting_is_changed_and_a_bad_value_refused(warm):
    async with using(**warm) as user:
        await user.press("f7", "down", "enter", "ctrl+e", "ctrl+u", "x", "enter")
        await user.sees("top_k cannot be")
        await user.press("enter", "ctrl+e", "ctrl+u", "7", "enter")
        await user.until(lambda: user.session.settings.sampling.top_k == 7)
