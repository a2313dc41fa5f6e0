"""The installed app in a real terminal, with real signals."""

import os
import signal

import pytest

from tests.support import tiny
from tests.support.driving import SMOL, flags_for, has_ended, saved_replies, tpuchat_json, wait_for
from tpuchat.client import process
from tpuchat.store.history import History

pytestmark = pytest.mark.slow


def saved_messages():
    history = History()
    return [message.content for chat in history.chats() for message in history.messages(chat.id)]


def test_a_real_model_answers_and_quitting_frees_it(terminal):
    app = terminal.open(SMOL, "--device", "cpu", "--compile", "never", "--max-new-tokens", "12")
    terminal.type("Quick question:", "C-j", "What is the capital of France?", "Enter")
    terminal.sees("tokens ·")
    prompt, reply = saved_messages()
    assert prompt == "Quick question:\nWhat is the capital of France?"
    assert "Paris" in reply
    terminal.type("/copy", "Enter")
    wait_for(lambda: terminal("show-buffer", check=False) == reply)
    terminal.type("C-q")
    wait_for(lambda: has_ended(app))
    assert process.running_pid() is None


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_after_a_dropped_connection_continue_shows_the_reply_still_streaming(terminal, warm, ending):
    engine = tpuchat_json("engine", "status")["pids"]
    app = terminal.open("--keep", warm["model"], *flags_for({name: warm[name] for name in warm if name != "model"}))
    terminal.type("w9", "Enter")
    wait_for(lambda: saved_messages()[1:] and saved_messages()[1])
    terminal.type("half a thought")
    terminal.sees("half a thought")
    os.kill(app, ending)
    wait_for(lambda: has_ended(app))
    prompt, so_far = saved_messages()
    assert (prompt, tpuchat_json("engine", "status")["busy"]) == ("w9", True)

    app = terminal.open("--continue")
    terminal.sees("Writing")
    if ending != signal.SIGKILL:
        terminal.sees("half a thought")
        terminal.type("C-u")
    terminal.type("Escape")
    terminal.sees("■ stopped")
    whole = saved_messages()[1]
    assert whole.startswith(so_far)
    assert len(whole) > len(so_far)
    terminal.type("/detach", "Enter")
    wait_for(lambda: has_ended(app))
    assert tpuchat_json("engine", "status")["pids"] == engine


def test_a_queued_message_and_a_changed_setting_outlive_a_hangup(terminal, warm):
    flags = flags_for({name: warm[name] for name in warm if name != "model"})
    app = terminal.open("--keep", warm["model"], *flags, "--max-new-tokens=5")
    terminal.sees("● Ready")
    [rank] = tpuchat_json("engine", "status")["pids"]
    os.kill(rank, signal.SIGSTOP)  # So the second message is sure to be sent before the first is answered.
    try:
        terminal.type("w9", "Enter", "w10", "Enter", "/set temperature 0.9", "Enter")
        terminal.sees("temperature is now 0.9")
        os.kill(app, signal.SIGHUP)
        wait_for(lambda: has_ended(app))
    finally:
        os.kill(rank, signal.SIGCONT)
    wait_for(lambda: all(reply.finish_reason for reply in saved_replies()))
    first, second = saved_replies()
    tiny.assert_greedy(first, warm["model"])
    tiny.assert_greedy(second, warm["model"])
    assert second.prompt_token_ids[:9] == first.prompt_token_ids + first.token_ids

    sampling = tpuchat_json("ask", "w11", "--continue", "--keep")["sampling"]
    assert (sampling["temperature"], sampling["max_new_tokens"]) == (0.9, 5)
    assert tpuchat_json("engine", "status")["pids"] == [rank]


def test_the_prompt_is_written_in_the_users_editor(terminal, warm, monkeypatch):
    monkeypatch.setenv("VISUAL", "sed -i s/draft/edited/")
    app = terminal.open("--keep")
    terminal.type("my draft")
    terminal.sees("my draft")
    terminal.type("C-g")
    terminal.sees("my edited")
    terminal.type("C-q")
    wait_for(lambda: has_ended(app))
    assert saved_messages() == []
