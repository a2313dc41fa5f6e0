"""Keys, the mouse, completion and the palette."""

import importlib
import pkgutil
from collections import defaultdict
from types import SimpleNamespace

import pytest
from textual import events
from textual.binding import Binding
from textual.dom import DOMNode

from tests.support.piloting import using
from tests.tui.test_app import exchange
from tests.tui.test_dashboard import compiled, events_of
from tpuchat import tui
from tpuchat.protocol.records import Reply
from tpuchat.tui import commands, completion
from tpuchat.tui.app import ChatApp
from tpuchat.tui.screens.palette import search


def our_bindings():
    for found in pkgutil.walk_packages(tui.__path__, "tpuchat.tui."):
        module = importlib.import_module(found.name)
        for owner in vars(module).values():
            if isinstance(owner, type) and issubclass(owner, DOMNode) and owner.__module__ == found.name:
                yield from ((owner, one) for one in Binding.make_bindings(vars(owner).get("BINDINGS", [])))


def test_a_letter_or_a_control_key_means_one_thing():
    meanings = defaultdict(set)
    for owner, binding in our_bindings():
        if (len(binding.key) == 1 or binding.key.startswith("ctrl+")) and owner.__name__ != "Confirm":
            meanings[binding.key].add(binding.action)
    shared = {key: actions for key, actions in meanings.items() if len(actions) > 1}
    assert shared == {
        "c": {"app.command('copy')", "copy"},
        "n": {"next_uncertain", "rank(1)"},  # Go to the next one that stands out.
        "r": {"app.command('regen')", "screen.examine"},  # Run it again.
        "s": {"app.command('write')", "save"},
    }
    assert {command.key for command in commands.TABLE if command.key} == {one.key for one in ChatApp.BINDINGS}


@pytest.mark.parametrize(
    ("typed", "line"),
    [
        ("how do I change the temperature", "/set temperature "),
        ("memory", "/chips"),
        ("lora", "/adapter"),
        ("dark mode", "/theme"),
        ("logprobs", "/tokens"),
        ("tensor parallel", "/sharding"),
        ("old chats", "/history"),
        ("quit", "/exit"),
        ("more chips", "/sharding"),
        ("perplexity", "/score"),
        ("nan in which layer", "/activations"),
        ("attention heads", "/attention"),
        ("zzz", None),
    ],
)
def test_the_palette_finds_a_command_by_what_it_does(typed, line):
    assert next((entry.line for entry in search(typed)), None) == line


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("/set", ["/set ", "/settings "]),
        ("/set top", ["/set top_k ", "/set top_p "]),
        ("/set dtype=bf", ["/set dtype=bfloat16"]),
        ("/compare top_k=1 tempe", ["/compare top_k=1 temperature="]),
        ("/compare my", ['/compare "my notes.txt"']),
        ("/compare top_k=1 prompts=r", ["/compare top_k=1 prompts=runs/"]),
        ("/read ", ["/read my notes.txt", "/read runs/"]),
        ("/export my n", ["/export my notes.txt"]),
        ("/read .", ["/read .hidden"]),
        ("/read ~/ru", ["/read ~/runs/"]),
        ("/model ", ["/model team/used", "/model runs/"]),
        ("/score r", ["/score run=", "/score runs/"]),
        ("/score window=8 run=", ["/score window=8 run=runs/"]),
        ("/score my notes.txt against=tea", ["/score my notes.txt against=team/used"]),
        ("/score against=dtype=bf", ["/score against=dtype=bfloat16"]),
        ("/score my n", ["/score my notes.txt"]),
        ("/score Some text that r", []),
        ("/read nowhere/\0", []),
    ],
)
def test_commands_settings_and_paths_complete(typed, expected, tmp_path, monkeypatch):
    (folder := tmp_path / "here" / "runs").mkdir(parents=True)
    for name in ("my notes.txt", ".hidden", "bell\a"):
        (folder.parent / name).touch()
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    app = SimpleNamespace(session=SimpleNamespace(history=SimpleNamespace(models=lambda: ["", "team/used"])))
    assert [offer.text for offer in completion.offers(typed, app)] == expected


@pytest.mark.parametrize(("typed", "sent"), [("// TODO", "// TODO"), ("//help me", "/help me"), ("///", "///")])
def test_a_slash_is_dropped_only_to_escape_a_command(typed, sent):
    assert commands.unescaped(typed) == sent


async def test_tab_completes_a_path_and_never_leaves_a_command(warm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("w30 w31")
    async with using(**warm, turns=exchange("w20")) as user:
        user.type_at_once(*"/read q.", "tab", *"txt")
        await user.until(lambda: user.chat.prompt.text == "/read q.txt")
        user.chat.prompt.clear()
        user.type_at_once(*"/read p.", "tab", "enter")
        await user.until(lambda: user.chat.prompt.text == "w30 w31")


async def test_the_first_screen_offers_prompts_and_recent_chats(warm):
    async with using(**warm, turns=exchange("w20", prompt="An old question")) as user:
        await user.press("ctrl+n")
        await user.sees(warm["model"][-20:], "CPU · float32", "Ready on the CPU", "An old question", "just now")
        await user.click("Ready on the CPU")
        await user.sees("✓ Find the hardware CPU: --device cpu was given")
        await user.click("In two sentences")
        assert user.chat.prompt.text == "In two sentences, what is a KV cache?"
        await user.press("tab", "t", "tab")
        await user.sees("❯ An old question")
        user.type_at_once("escape", "tab", "enter")
        await user.sees("w20")
        await user.press("tab")
        user.app.post_message(events.Paste(" Pasted."))
        await user.until(lambda: user.chat.prompt.text.endswith("cache?t Pasted."))
        user.type_at_once("tab", *"ttt")
        await user.sees("Tokenizer")


async def test_the_mouse_steps_between_siblings_unfolds_selects_and_dismisses(warm):
    async with using(**warm, turns=exchange("")) as user:
        conversation = user.session.conversation
        first = Reply(text="Four it is.", reasoning="two and two", finish_reason="eos")
        conversation.set_reply(conversation.branch[-1], first)
        await user.press("ctrl+r")
        await user.reply()
        await user.sees("reached max_new_tokens", "● Ready")  # Until then the lines are still moving.
        await user.click("‹")
        await user.click("▸ Reasoning")
        await user.sees("‹ 1/2 ›", "two and two")

        x, y = user.place_of("Four it is.")
        await user.pilot.mouse_down(offset=(x, y))
        await user.pilot._post_mouse_events([events.MouseMove, events.MouseUp], offset=(x + 6, y), button=1)
        await user.until(lambda: user.app.clipboard == "Four it")
        user.app.clear_notifications()

        await user.click("You")
        await user.sees("You ◀ selected")
        await user.press("escape")
        for dismiss in (lambda: user.click("✕"), lambda: user.press("escape")):
            await user.enter("/image")
            await user.sees("There is no command /image")
            await dismiss()
            await user.until(lambda: "There is no command" not in user.screen)
        await user.click("Sharding")
        await user.until(lambda: getattr(user.app.screen, "tab", "") == "sharding")


async def test_eight_chips_fit_80x24_with_the_compiles_and_only_a_surprise_enters_the_chat(warm):
    async with using(**warm, turns=exchange("w20")) as user:
        await user.sees("● Ready")
        for event in (*events_of(8, "2x4"), compiled("decode", 3), compiled("graph", 1, unexpected=True)):
            user.session.engine.apply(event)
            user.session.observer.engine_changed(event)
        await user.sees("Unexpected compile: graph")
        assert "decode" not in user.screen
        await user.press("f2")
        await user.sees(*(f"chip {number}" for number in range(8)), "decode 1 × 64", "Why graph")
