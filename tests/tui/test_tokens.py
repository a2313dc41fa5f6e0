"""The Tokens and Compare screens."""

from tests.support.piloting import using


async def test_the_token_views(warm):
    async with using(**warm) as user:
        reply = await user.say("w9")
        await user.press("f5", "right", "right", "l")
        await user.sees("Logit lens", "top predictions")
        await user.press("escape", "w")
        await user.sees("watermark not found")
        await user.press("tab")
        await user.sees("<user> w9 <end> <assistant>", "Token 1 of 4")
        await user.press("tab", *"w17")
        await user.sees("17 w17 77 31 37")
        await user.press("tab")
        await user.sees("entropy", "3 of 6", "n Next uncertain", "w Watermark", "esc Back")
        await user.press("down", "enter")
        await user.sees("‹ 2/2 ›")
        assert (await user.reply()).token_ids[:3] == [*reply.token_ids[:2], reply.logprobs[2].top[1].id]


async def test_compare_shows_both_sides_and_goes_on_from_the_chosen_one(warm):
    async with using(**warm, seed=1) as user:
        await user.say("w9")
        await user.enter("/compare temperature=9")
        await user.sees(
            "temperature=default", "temperature=9.0", "First difference: token", "the other side's token", "tok/s"
        )
        await user.press("2")
        await user.sees("‹ 3/3 ›")
        await user.until(lambda: user.session.settings.sampling.seed == 1)
        assert user.session.settings.sampling.temperature == 9
        await user.enter("/detect")
        await user.sees("Green-list watermark not found", "mean g-value")
