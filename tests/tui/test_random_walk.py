"""A seeded random walk over every screen, key and size. Set TPUCHAT_WALKS for more walks than the one that CI takes."""

import os
import random

import pytest

from tests.support.piloting import using
from tests.tui.test_app import CODE, CONTROLS, MARKUP, exchange
from tests.tui.test_getting_around import our_bindings
from tpuchat import logs
from tpuchat.client import subcommand
from tpuchat.errors import Failure
from tpuchat.session.engine_controller import EngineController
from tpuchat.tui import commands
from tpuchat.tui.screens import models

SIZES = [(30, 10), (37, 24), (46, 16), (80, 24), (119, 30), (140, 40), (220, 60)]
LEAVES_THE_APP = {"ctrl+q", "ctrl+d", "ctrl+g"}
PAGE_KEYS = [command.key for command in commands.TABLE if command.page]
LINES = ["w9", "/set top_k 3", "/theme light", "/save", "/rename", "/think", "/panel", "/nonsense", "/read /", MARKUP]
VIEWS = ["/score", f"/score against=top_k=2 w9 {MARKUP}", "/activations", "/attention"]


@pytest.fixture
def contained(monkeypatch, tmp_path, hub):
    """Keep a walk from writing outside its folder, and from restarting the engine that other tests share."""

    tracebacks = []  # Of the exceptions that the app shows as errors and survives.

    async def refuse(*_, **__):
        raise Failure("Not during a walk.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logs, "append", lambda _, traceback: tracebacks.append(traceback.decode()))
    monkeypatch.setattr(subcommand, "run", refuse)
    monkeypatch.setattr(EngineController, "_load", refuse)
    monkeypatch.setattr(models.local, "delete", lambda _: 0)
    yield
    assert not tracebacks, tracebacks[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TPUCHAT_WALKS", "1"))))
async def test_no_order_of_keys_clicks_and_sizes_crashes_the_app(warm, contained, seed):
    chance = random.Random(seed)
    keys = sorted({binding.key for _, binding in our_bindings()} - LEAVES_THE_APP)
    keys += ["enter", "escape", "tab", "down", "right"] * 3
    turns = exchange(f"{MARKUP}\n\n{CONTROLS}\n\n```py\n{CODE}```\n\n|a|b|\n|-|-|\n|漢字|2|")
    async with using(size=SIZES[seed % len(SIZES)], turns=turns, **warm) as user:
        await user.say("w9")
        for page in chance.sample(pages := PAGE_KEYS * 2 + VIEWS, len(pages)):
            if page in VIEWS:
                command, argument = commands.parse(page)
                user.app.action_command(command.name, argument)
                await user.pilot.pause()
            else:
                user.type_at_once(page)
            user.type_at_once(*chance.choices(keys, k=chance.randrange(3)))
            await user.pilot.resize_terminal(*(size := chance.choice(SIZES)))
            await user.pilot.click(offset=(chance.randrange(size[0]), chance.randrange(size[1])))
            user.type_at_once(*chance.choices(keys, k=5))
            await user.pilot.pause()
            if user.app.screen is user.chat:
                user.chat.start_prompt(chance.choice(LINES))
                user.type_at_once("enter", chance.choice(keys))
            assert user.app.crash is None
        await user.press("escape")  # Ctrl+N would overtake an Enter that is still on its way.
        await user.press("ctrl+n")  # The app still answers.
        await user.until(lambda: user.app.screen is user.chat and not user.session.conversation.branch)
