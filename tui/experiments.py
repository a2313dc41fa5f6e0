"""The commands for trying things out: adapters, comparisons, attention and watermark detection."""

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tpuchat.config.prompts import read_prompts
from tpuchat.errors import BadInput, nearest
from tpuchat.session import compare as comparing
from tpuchat.session import detection
from tpuchat.session.sides import parse_side
from tpuchat.session.wording import describe_detection
from tpuchat.tui import actions
from tpuchat.tui.screens.dialogs import Choose

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

PROMPTS = "prompts="
_OFF = "off"


async def adapter(app: "ChatApp", argument: str) -> None:
    """Add, switch to, turn off or delete an adapter. An added adapter can be named by the last part of its path."""
    known, loaded = app.session.controller.adapters, app.session.engine.loaded
    active = loaded.setup.adapter if loaded else None
    by_name = {Path(path).name: path for path in known} | {path: path for path in known}
    verb, _, name = argument.partition(" ")
    name = (name if verb in ("add", "delete") else argument).strip(" \"'")
    if verb == "delete":
        if name not in by_name:
            fix = nearest(name, by_name, "/adapter lists those that have been.")
            raise BadInput(f"No adapter called {name!r} has been added.", fix)
        if by_name[name] == active:
            await actions.change(app, {"adapter": _OFF})
        known.remove(by_name[name])
        app.chat.show_note(f"{name} was removed from the list. Its files were not deleted.")
        return
    if not (name or known):
        raise BadInput("No adapter has been added.", "Write /adapter PATH, with a folder or a Hub id.")
    if name := name or await app.ask(Choose("Adapter", [*known, _OFF], active or _OFF)):
        await actions.change(app, {"adapter": by_name.get(name, name)})


async def compare(app: "ChatApp", argument: str) -> None:
    """Compare the replies to the last message, or to a file of prompts, with those of other settings."""
    from tpuchat.tui.screens.compare import CompareScreen
    from tpuchat.tui.screens.compare_prompts import ComparePromptsScreen

    file, words = _file_and_settings(actions.words(argument))
    pairs = [word.partition("=") for word in words]
    if not pairs or not (file or all(value for *_, value in pairs)):
        examples = "temperature=1, adapter=off, model=ID, compile=never or tp=4"
        raise BadInput("/compare needs the settings that differ.", f"Give one or more, such as {examples}.")
    if file:
        prompts = await asyncio.to_thread(read_prompts, Path(file))
        await app.push_screen(ComparePromptsScreen(prompts, parse_side(words)))
        return
    app.chat.show_note(f"Answering your last message twice: with the current settings, then with {argument}.")
    comparison = await comparing.compare(app.session, {name: value for name, _, value in pairs})
    await comparing.keep(app.session, await app.push_screen_wait(CompareScreen(comparison)))


def _file_and_settings(words: list[str]) -> tuple[str, list[str]]:
    """Take out the file of prompts, which is named as `prompts=FILE` or is a first word that is no setting."""
    files = [word for word in words if word.startswith(PROMPTS)]
    if words and not files and ("=" not in words[0] or os.path.isfile(os.path.expanduser(words[0]))):
        return words[0], words[1:]
    if len(files) > 1 or PROMPTS in files:
        raise BadInput("/compare takes one file of prompts.", "Write /compare prompts=FILE NAME=VALUE.")
    return (files[0].removeprefix(PROMPTS) if files else ""), [word for word in words if word not in files]


async def attention(app: "ChatApp", _: str) -> None:
    await app.action_show_page("tokens", "attention")


async def detect(app: "ChatApp", text: str) -> None:
    session = app.session
    results = await (
        detection.of_text(session, text) if text else detection.of_reply(session, actions.target(app, "assistant"))
    )
    for result in results:
        app.chat.show_note(describe_detection(result))
