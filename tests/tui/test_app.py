"""The chat screen, at 80x24."""

import os
import signal

import pytest
from textual import events

from tests.support import tiny
from tests.support.piloting import using
from tpuchat.client import process
from tpuchat.config.settings import Settings
from tpuchat.protocol.records import Reply, Turn
from tpuchat.tui.widgets.message import MessageView

MARKUP = "[/INST] a[i] [bold]x List<int> <T>"
CONTROLS = "\x1b[2J \x1b]0;title\x07 \x1b]52;c;eA==\x07 \u202e &#x202e;"
CODE = "def f():\n\treturn '<b>[i]'\n"


def exchange(reply, prompt="w9"):
    return [Turn("user", prompt), Turn("assistant", reply)]


@pytest.mark.slow
async def test_a_message_sent_early_is_queued_and_the_chat_outlives_its_engine(saved):
    async with using(model=saved("llama")) as user:
        await user.enter("w9")
        await user.sees("waiting for the engine")
        reply = await user.reply()
        await user.sees(reply.text, "● Ready", "CPU", "tok/s", "context <1%")
        os.kill(process.running_pid(), signal.SIGKILL)
        await user.sees("The engine was killed (SIGKILL)", "Ctrl+R restarts", "F8 doctor", reply.text)
        await user.press("escape")
        await user.until(lambda: "Ctrl+R restarts" not in user.screen)
        await user.enter("w10")
        await user.sees("Ctrl+R restarts")
        await user.press("ctrl+r")
        tiny.assert_greedy(await user.reply(), saved("llama"))
        await user.press("ctrl+d")
    assert process.running_pid() is None


@pytest.mark.parametrize("key", ["escape", "ctrl+c"])
async def test_stopping_marks_the_reply_and_the_app_lives(warm, key):
    async with using(**warm, max_new_tokens=None) as user:
        await user.enter("w9")
        await user.until(lambda: len(user.session.conversation.branch[-1].content) > 12)
        await user.press(key)
        await user.sees("■ stopped")
        await user.enter("/set max_new_tokens 3")
        await user.sees("max_new_tokens is now 3")
        tiny.assert_greedy(await user.say("w10"), warm["model"])


async def test_a_long_paste_folds_and_is_sent_whole_only_on_enter(warm):
    lines = [f"w{10 + number}" for number in range(200)]
    lines[50] = "/exit"
    async with using(**warm) as user:
        user.app.post_message(events.Paste("\r".join(lines)))
        await user.sees("[#1 200 lines")
        assert user.session.conversation.branch == []
        await user.press("enter")
        await user.reply()
        assert user.session.conversation.branch[0].content == "\n".join(lines)
        await user.press("up")
        assert user.chat.prompt.whole_text == "\n".join(lines)
        user.chat.prompt.clear()
        user.chat.prompt.paste("\n".join(lines))
        await user.press("backspace")
        assert user.chat.prompt.text == ""


async def test_outside_text_stays_text(warm):
    async with using(**warm, turns=exchange(f"{MARKUP}\n\n{CONTROLS}", prompt=f"{MARKUP} \x1b[2J")) as user:
        await user.sees(f"{MARKUP} ␛[2J", "␛]0;title␇", "<U+202E> <U+202E>")
        assert user.screen.count(MARKUP) == 2
        await user.enter(f"/read {MARKUP}")
        await user.sees(f"Cannot read {MARKUP}")
        await user.press("ctrl+f")
        await user.sees("History", f"{MARKUP} ␛[2J")
        assert user.session.history.messages(user.session.conversation.chat.id)[1].content == f"{MARKUP}\n\n{CONTROLS}"


async def test_page_up_holds_the_view_while_a_reply_streams_and_end_follows_again(warm):
    async with using(**warm, max_new_tokens=None, turns=exchange("\n\n".join(["w20"] * 40))) as user:
        transcript = user.chat.transcript
        await user.enter("w9")
        await user.press("pageup")
        held, height = transcript.scroll_y, transcript.max_scroll_y
        await user.until(lambda: transcript.max_scroll_y > height + 3)
        assert transcript.scroll_y == held
        await user.press("end")
        await user.until(lambda: transcript.scroll_y == transcript.max_scroll_y)
        await user.press("escape")
        await user.reply()


async def test_a_message_too_long_for_the_context_comes_back_to_the_prompt(warm):
    async with using(**warm) as user:
        await user.enter(text := "w9 " * 17_000)
        await user.sees("The context holds 16,384 tokens")
        assert (user.chat.prompt.whole_text, user.session.conversation.branch) == (text, [])


async def test_editing_and_regenerating_add_branches_to_step_between(warm):
    async with using(**warm) as user:
        first = await user.say("w9")
        await user.press("ctrl+r")
        await user.sees("‹ 2/2 ›")
        await user.reply()
        await user.press("tab", "up", "e", "0", "enter")
        edited = await user.reply()
        await user.sees("w90", edited.text)
        await user.press("tab", "up", "left")
        await user.sees("‹ 1/2 ›", first.text)
        await user.press("escape", "ctrl+n")
        await user.sees("Recent chats", "Prompts to try")


async def test_a_code_block_is_copied_exactly_or_saved(warm, tmp_path):
    async with using(**warm, turns=exchange(f"Try:\n\n```python\n{CODE}```\n\nDone.")) as user:
        await user.press("tab", "down", "c")
        await user.sees("code block 1 of 1", "OSC 52")
        assert user.app.clipboard == CODE
        await user.press("s")
        await user.sees("Save to the file")
        user.app.screen.query_one("Input").value = str(tmp_path / "f.py")
        await user.press("enter")
        await user.until((tmp_path / "f.py").exists)
    assert (tmp_path / "f.py").read_text() == CODE


async def test_commands_complete_and_a_typo_loses_nothing(warm):
    async with using(**warm) as user:
        await user.press(*"/sys", "tab", *"w7", "enter")
        await user.sees("System prompt, from the next reply on: w7")
        await user.enter("/sett top_k 3")
        await user.sees("The nearest valid one is /set.")
        assert user.chat.prompt.text == "/sett top_k 3"
        await user.enter("/theme light")
        await user.until(lambda: user.app.theme == "light")
        assert Settings.load({}).preferences.theme == "light"


async def test_the_palette_runs_a_command_or_starts_one_that_needs_an_argument(warm):
    async with using(**warm, turns=exchange("w20")) as user:
        await user.press("ctrl+p", *"new chat")
        await user.sees("Start a new chat", "Ctrl+N /new")
        await user.press("enter")
        await user.until(lambda: user.session.conversation.branch == [])
        await user.press("f2", "ctrl+p", *"attach", "enter")
        await user.until(lambda: user.chat.prompt.text == "/read " and user.app.screen is user.chat)


async def test_a_chat_of_a_thousand_messages_mounts_only_a_window_and_esc_still_answers(warm):
    turns = [turn for number in range(500) for turn in exchange("w21 " * 150, f"question {number}.")]
    async with using(**warm, max_new_tokens=None, turns=turns) as user:
        assert len(user.chat.query(MessageView)) == 20
        await user.enter("w9")
        await user.until(lambda: user.session.conversation.branch[-1].content)
        await user.press("escape")
        reply = await user.reply()
        assert (reply.finish_reason, reply.dropped_messages > 800) == ("cancelled", True)
        await user.enter("/history question 7.")
        await user.sees("History", "question 7.")
        await user.press("enter")
        await user.sees("question 7.", "◀ found")
        assert user.chat.prompt.has_focus
        assert len(user.chat.query(MessageView)) == 20
        assert len(user.chat.query("*")) < 60


async def test_reasoning_is_folded_until_asked_for(warm):
    async with using(**warm, turns=exchange("")) as user:
        conversation = user.session.conversation
        conversation.set_reply(
            conversation.branch[-1], Reply(text="Four.", reasoning="two and two", finish_reason="eos")
        )
        user.chat.transcript.sync()
        await user.sees("▸ Reasoning, 3 words", "Four.")
        assert "two and two" not in user.screen
        await user.press("ctrl+t")
        await user.sees("two and two")
