"""Driving the app headless, against a real engine."""

import asyncio
import time
from contextlib import asynccontextmanager

from textual import events

from tests.support.driving import PATIENCE, chatter
from tpuchat import paths
from tpuchat.tui.app import ChatApp


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.session, self.chat = app, pilot, app.session, app.chat

    @property
    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        await self.pilot.press(*keys)

    def type_at_once(self, *keys):
        """Send keys as a terminal does when they are typed ahead, with no time for the app between them."""
        for key in keys:
            event = events.Key(key, key if len(key) == 1 else None)
            event.set_sender(self.app)
            self.app.post_message(event)

    async def click(self, text):
        """Click the first place on the screen where this text stands."""
        await self.sees(text)
        await self.pilot.click(offset=self.place_of(text))

    def place_of(self, text):
        return next((line.index(text), y) for y, line in enumerate(self.screen.split("\n")) if text in line)

    async def enter(self, text):
        self.chat.prompt.put(text)
        await self.press("enter")

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE / 3
        while not condition():
            assert time.monotonic() < deadline, self.screen
            assert self.app.crash is None
            await asyncio.sleep(0.02)  # The screen is drawn on a timer, and tells nobody.

    async def sees(self, *texts):
        await self.until(lambda: all(" ".join(text.split()) in " ".join(self.screen.split()) for text in texts))

    async def say(self, text):
        await self.enter(text)
        return await self.reply()

    async def reply(self):
        await self.until(lambda: self.session.conversation.branch and not self.session.replies)
        return self.session.conversation.reply(self.session.conversation.branch[-1])


@asynccontextmanager
async def using(size=(80, 24), turns=(), **settings):
    session = chatter(**{"max_new_tokens": 6, "logprobs": 5} | settings)
    if turns:
        session.tree.add_turns(list(turns))
        session.conversation.save()
    app = ChatApp(session, keep=paths.run_folder().parent.is_symlink())
    async with app.run_test(size=size, notifications=True) as pilot:
        yield User(app, pilot)
    assert app.crash is None
