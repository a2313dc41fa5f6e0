"""The Tokens and Compare screens."""

import asyncio
import math
import random

import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from textual.style import Style

from tests.support.piloting import using
from tpuchat import themes
from tpuchat.errors import Failure
from tpuchat.protocol.queries import LayerGuess
from tpuchat.protocol.records import Alternative, TokenLogprobs
from tpuchat.session.follower import Follower
from tpuchat.tui.probability import BANDS, percent, percent_below
from tpuchat.tui.widgets.compare_side import candidates_at_difference
from tpuchat.tui.widgets.flow import label, wrap_tokens
from tpuchat.tui.widgets.stats import figures_of


def sampled(id, probability, top):
    """Return a token called `t` and its id. `top` maps the ids of its alternatives to their probabilities."""
    alternatives = [Alternative(other, math.log(share), f"t{other}") for other, share in top.items()]
    return TokenLogprobs(id, math.log(probability), f"t{id}", 1.0, alternatives)


async def click_on(user, text, after="", times=1):
    """Click the first place where the screen shows `text`, from the line that shows `after` on."""
    lines = user.screen.splitlines()
    start = next(y for y, line in enumerate(lines) if after in line)
    y = next(y for y in range(start, len(lines)) if text in lines[y])
    await user.pilot.click(offset=(lines[y].index(text), y), times=times)


async def test_the_token_views(warm):
    async with using(**warm) as user:
        reply = await user.say("w9")
        await user.press("f5", "right", "right", "l")
        await user.sees("Logit lens", "2 layers", "Layer 0")
        await user.press("w")
        await user.sees("watermark not found", "not favoured")
        await user.press("tab")
        await user.sees("<user> ·w9 ·<end> ·<assistant>", "Token 1 of 4")
        await click_on(user, "<end>")
        await user.sees("Token 3 of 4", "From the chat template")
        await user.press("tab", *"w17")
        await user.sees("Id 17", "Bytes 77 31 37")
        await user.press("tab")
        await user.sees("Reply token 3 of 6")
        await user.press("tab")
        await user.sees("entropy", "Token 3 of 6", "n Next uncertain", "w Watermark", "Esc Back")
        await user.press("down", "enter")
        await user.sees("‹ 2/2 ›")
        assert (await user.reply()).token_ids[:3] == [*reply.token_ids[:2], reply.logprobs[2].top[1].id]


async def test_keys_typed_as_the_screen_opens_reach_it(warm):
    async with using(**warm) as user:
        reply = await user.say("w9")
        user.type_at_once("f5", "tab")
        await user.sees("What the model saw", "Token 1 of 4")
        await user.press("escape")
        user.type_at_once("f5", "n", "down", "enter")
        await user.sees("‹ 2/2 ›")
        index = next(index for index in range(1, 6) if reply.logprobs[index].logprob < math.log(0.5))
        assert (await user.reply()).token_ids[: index + 1] == [
            *reply.token_ids[:index],
            reply.logprobs[index].top[1].id,
        ]


async def test_the_mouse_branches_from_a_long_reply_that_has_been_shown_at_every_size(warm):
    async with using(**warm) as user:
        reply = await user.say("w9")
        tokens = [sampled(10, 0.95, {10: 0.95}), sampled(11, 1e-7, {20: 0.9999, 21: 1e-5})]
        tokens += [sampled(12, 0.95, {12: 0.95})] * 19_998
        long_reply = replace(reply, logprobs=tokens, token_ids=[token.id for token in tokens])
        user.session.conversation.set_reply(user.session.conversation.branch[-1], long_reply)
        await user.press("f5")
        await click_on(user, "Reply", after="Tokenizer")  # The keys still go to the tokens.
        await user.press("l", "end")
        await user.sees("Token 20,000 of 20,000", "do not fit")
        for size in ((30, 8), (140, 40), (80, 24)):
            await user.pilot.resize_terminal(*size)
        await user.press("l", "home")
        await user.sees("Token 1 of", "t10 t11 t12")
        await user.press("n")
        await user.sees("Token 2 of")
        await click_on(user, "t12")
        await user.sees("Token 3 of")
        await click_on(user, "t11")
        await user.sees("Token 2 of", ">99.9%", "<0.01% chosen")
        await click_on(user, "t21")
        await user.sees("› t21")
        await click_on(user, "t21", times=2)
        await user.sees("‹ 2/2 ›")
        assert (await user.reply()).token_ids[:2] == [10, 21]


async def test_compare_shows_both_sides_and_goes_on_from_the_chosen_one(warm):
    async with using(**warm, seed=1) as user:
        await user.say("w9")
        await user.enter("/compare temperature=9")
        await user.sees("temperature=default", "temperature=9.0", "First difference: token", "other side", "tok/s")
        await user.press("f2", "ctrl+r")
        await user.sees("First choose the reply", "Keep the right")
        user.app.clear_notifications()
        await click_on(user, "Keep the right")
        await user.sees("‹ 3/3 ›")
        await user.until(lambda: user.session.settings.sampling.seed == 1)
        assert user.session.settings.sampling.temperature == 9
        await user.enter("/detect")
        await user.sees("Green-list watermark not found", "mean g-value")


async def test_the_lens_has_one_query_out_and_shows_only_the_answer_for_its_token():
    asked, answers, shown = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()

    async def ask(index):
        asked.put_nowait(index)
        if not await answers.get():
            raise Failure("Refused.")
        return [LayerGuess(index, [], 0.0)]

    lens = Follower(ask, lambda: shown.put_nowait(lens.answer), rest_seconds=0)
    running = asyncio.create_task(lens.run())
    lens.follow(0)
    assert await asked.get() == 0
    for index in (1, 2, 3):
        lens.follow(index)
    answers.put_nowait(True)
    assert await shown.get() is None
    assert await asked.get() == 3
    answers.put_nowait(False)
    assert (await shown.get()).cause == "Refused."
    lens.follow(0)
    assert lens.answer == [LayerGuess(0, [], 0.0)]
    lens.follow(3)
    assert lens.answer is None
    assert await asked.get() == 3
    assert asked.empty()
    running.cancel()


@pytest.mark.parametrize(
    ("probability", "figure", "bound"),
    [
        (0.99996, ">99.9%", "<100.0%"),
        (0.1234, "12.3%", "<12.4%"),
        (0.00042, "0.04%", "<0.05%"),
        (1e-30, "<0.01%", "<0.01%"),
    ],
)
def test_probabilities_are_true_figures(probability, figure, bound):
    assert (percent(math.log(probability)), percent_below(math.log(probability))) == (figure, bound)


def test_a_token_that_the_model_ruled_out_does_not_overflow_the_perplexity():
    assert ("Perplexity", "over a billion") in figures_of([TokenLogprobs(1, -1e4, "a", 0.0, [])])


def test_compare_lists_both_tokens_however_unlikely():
    top = {id: 0.1 / id for id in range(1, 21)}
    rows = candidates_at_difference(sampled(9, top[9], top), sampled(50, 0.9, {}))
    assert [(row.text, row.remark, row.is_bound) for row in rows[3:]] == [
        ("t9", "this side", False),
        ("t50", "other side", True),
    ]


def test_wrapping_keeps_every_token_apart_and_in_view():
    chance = random.Random(0)
    texts = chance.choices(["a", " word", "", "\n\n", "\t", "\x1b[2J", "世界", "\u0301", "[/b]", "=" * 90], k=500)
    for width in (8, 9, 40):
        drawn = [""] * len(texts)
        for line in wrap_tokens(texts, width):
            end = -1
            for place in line:
                assert end < place.x < place.x + cell_len(place.text) <= width
                end = place.x + cell_len(place.text)
                drawn[place.token] += place.text
        assert drawn == [label(text) for text in texts]


def luminance(colour):
    linear = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in colour.normalized)
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("name", ["dark", "light", "high-contrast"])
def test_the_heat_map_has_enough_contrast(name):
    theme = themes.load_all()[0][name]
    variables = theme.to_color_system().generate()
    for shade in BANDS:
        for drawn in (shade.tinted, shade.in_256[0 if theme.dark else 1]):
            style = Style.parse("$text on $background", variables) + Style.parse(drawn, variables)
            darker, lighter = sorted(map(luminance, (style.foreground, style.background)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (shade.label, drawn)


def test_the_bands_differ_with_no_colour():
    assert len({shade.untinted.partition("$")[0] for shade in BANDS}) == len(BANDS)
