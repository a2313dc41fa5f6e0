"""Makes the pictures in docs/ from real chats: .venv/bin/python scripts/screenshot.py [screenshot] [tokens]"""

import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path

from tpuchat.config.settings import Settings
from tpuchat.session.session import Observer, Session
from tpuchat.tui.app import ChatApp

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = ["In one sentence, what is a KV cache?", "Write a Python function for softmax, and nothing else."]


async def chat() -> str:
    session = Session(Settings.load({"model": MODEL, "compile": "always"}), Observer())
    app = ChatApp(session)
    async with app.run_test(size=(124, 34)) as pilot:
        await session.client.wait_until_ready()
        for prompt in PROMPTS:
            await session.replies.wait_for(session.send(prompt))
        await pilot.pause(2)  # For the next reading of the chips.
        return app.export_screenshot(title="tpuchat")


async def tokens() -> str:
    settings = {"model": MODEL, "compile": "never", "seed": 3, "temperature": 0.8, "max_new_tokens": 110, "logprobs": 5}
    session = Session(Settings.load(settings), Observer())
    app = ChatApp(session)
    async with app.run_test(size=(140, 40)) as pilot:
        await session.client.wait_until_ready()
        await session.replies.wait_for(session.send("Why is the sky blue? Answer in one paragraph."))
        await pilot.press("f5", "n", "n", "n", "l")
        while "Waiting" in app.export_screenshot():  # For the lens.
            await pilot.pause(0.5)
        await pilot.pause(1)  # For the status line.
        return app.export_screenshot(title="tpuchat")


PICTURES = {"screenshot": chat, "tokens": tokens}

if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        with tempfile.TemporaryDirectory() as os.environ["TPUCHAT_HOME"]:
            picture = asyncio.run(PICTURES[name]())
        picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
        # Without the web font, so that showing it fetches nothing.
        Path(__file__).parents[1].joinpath(f"docs/{name}.svg").write_text(re.sub(r"@font-face {[^}]*}", "", picture))
