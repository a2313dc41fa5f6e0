"""Makes the README's pictures from real chats: .venv/bin/python -m scripts.screenshot [chips] [tokens]

`chips` runs on the tests' TPU simulator, which needs g++, and takes about a quarter of an hour on two cores.
"""

import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tests import tpu_sim
from tpuchat.config.settings import Settings
from tpuchat.session.session import Observer, Session
from tpuchat.tui.app import ChatApp

DOCS = Path(__file__).parents[1] / "docs"


async def picture(title: str, prompts: list[str], keys: list[str], **settings: Any) -> str:
    session = Session(Settings.load({"max_new_tokens": 110} | settings), Observer())
    app = ChatApp(session)
    async with app.run_test(size=(140, 42)) as pilot:
        if problem := (await session.client.wait_until_ready()).problem:
            sys.exit(str(problem))
        for prompt in prompts:
            await session.replies.wait_for(session.send(prompt))
        await pilot.press(*keys)
        while "Waiting" in app.export_screenshot():  # For the logit lens.
            await pilot.pause(0.5)
        await pilot.pause(2)  # For the next reading of the chips.
        return app.export_screenshot(title=title)


def chips(folder: Path) -> str:
    prompts = [
        "In one sentence, what is a matrix?",
        "Name three uses of matrices, as a short list.",
        "Write a Python function that adds two numbers.",
    ]
    title = "tpuchat on four SIMULATED chips: memory and timings are not a TPU's"
    rules = {"embed_tokens": "replicate", "lm_head": "replicate"}
    settings = {
        "tp": 4,
        "tp_rules": rules,
        "context": 1024,
        "dtype": "float32",
        "compile": "always",
        "drafting": "off",
        "temperature": 0,
    }
    with patch.dict(os.environ, tpu_sim.Simulator(tpu_sim.build(folder), folder).environment):
        return asyncio.run(picture(title, prompts, [], model="HuggingFaceTB/SmolLM2-135M-Instruct", **settings))


def tokens(_: Path) -> str:
    prompts, keys = ["Why is the sky blue? Answer in one paragraph."], ["f5", "n", "n", "n", "l"]
    settings = {"device": "cpu", "compile": "never", "seed": 3, "temperature": 0.8, "logprobs": 5}
    return asyncio.run(
        picture("tpuchat on a CPU", prompts, keys, model="HuggingFaceTB/SmolLM2-360M-Instruct", **settings)
    )


if __name__ == "__main__":
    os.environ["COLORTERM"] = "truecolor"
    for make in (chips, tokens):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as os.environ["TPUCHAT_HOME"]:
                svg = make(Path(os.environ["TPUCHAT_HOME"])).replace("<svg ", '<svg xml:space="preserve" ', 1)
            # Without the web font, so that showing the picture fetches nothing.
            (DOCS / f"{make.__name__}.svg").write_text(re.sub(r"@font-face {[^}]*}", "", svg))
