"""`tpuchat --continue` prefers the chat that was cut off."""

import pytest

from tests.support.driving import chatter, flags_for, has_ended, tpuchat, wait_for
from tpuchat import paths
from tpuchat.protocol.records import Turn
from tpuchat.store.history import History


def chat_about(title, session=None):
    session = session or chatter()
    session.tree.add_turns([Turn("user", title)])
    session.conversation.save()
    return session


def app_with(title):
    marker = (session := chatter()).chats.mark_open_chat()
    return chat_about(title, session), marker


def kill(marker):
    marker._file.close()  # This is all that happens to it when its process ends.


def continued(prefer_cut_off=True):
    (session := chatter()).chats.continue_latest(prefer_cut_off)
    return session.conversation.chat.title


def test_a_chat_is_cut_off_only_once_its_app_has_gone():
    _, marker = app_with("app")
    chat_about("script")
    assert continued() == "script"
    kill(marker)
    assert (continued(), continued(prefer_cut_off=False)) == ("app", "script")


def test_it_is_the_chat_that_was_open_last_unless_that_is_deleted():
    session, marker = app_with("first")
    first = session.conversation.chat
    session.chats.new()
    chat_about("second", session).chats.open(first)
    kill(marker)
    assert continued() == "first"
    History().delete(first.id)
    assert continued() == "second"


def test_quitting_a_later_chat_moves_on_from_it_but_quitting_another_app_does_not():
    _, beside = app_with("beside")
    kill(app_with("cut off")[1])
    beside.quit(has_chatted=True)
    chatter().chats.mark_open_chat().quit(has_chatted=False)
    chat_about("script")
    assert continued() == "cut off"
    app_with("later")[1].quit(has_chatted=True)
    assert (continued(), list(paths.open_chats_folder().iterdir())) == ("later", [])


def test_the_app_runs_where_no_marker_can_be_written():
    paths.history_file().with_name("open-chats").touch()
    app_with("app")[1].quit(has_chatted=True)
    assert continued() == "app"


def test_two_chats_that_were_cut_off_together_come_back_one_each():
    for _, marker in [app_with("first"), app_with("second")]:
        kill(marker)
    (session := chatter()).chats.continue_latest(prefer_cut_off=True)
    session.chats.mark_open_chat()
    assert (session.conversation.chat.title, continued()) == ("second", "first")


@pytest.mark.slow
def test_after_a_hangup_the_app_goes_back_to_its_own_chat_and_ask_to_the_latest(terminal, warm):
    chat_about("in the app")
    flags = ["--continue", "--keep", *flags_for({name: warm[name] for name in warm if name != "model"})]
    app = terminal.open(warm["model"], *flags)
    terminal.sees("in the app")
    chat_about("from a script")
    terminal("kill-session")
    wait_for(lambda: has_ended(app))
    tpuchat("ask", "w9", "-m", warm["model"], "--max-new-tokens=1", *flags)
    assert History().latest_chat().title == "from a script"
    terminal.open(warm["model"], *flags)
    terminal.sees("in the app")
