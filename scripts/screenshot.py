"""Makes docs/screenshot.svg from a real chat: .venv/bin/python scripts/screenshot.py"""

import asyncio
import os
import re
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TPUCHAT_HOME"]:
        picture = asyncio.run(chat())
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    # Without the web font, so that showing it fetches nothing.
    Path(__file__).parents[1].joinpath("docs/screenshot.svg").write_text(re.sub(r"@font-face {[^}]*}", "", picture))
