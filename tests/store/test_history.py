"""Saved chats: the tree, search, files in and out, and what a bad disk does to them."""

import shutil
import sqlite3
import stat
import subprocess
import sys

import pytest

from tests.support.driving import ROOT, chatter, chatting, refusal, tpuchat, tpuchat_json
from tpuchat import paths
from tpuchat.session.conversation import Conversation
from tpuchat.store import schema
from tpuchat.store.history import Chat, History
from tpuchat.store.search import search

MESSAGES = [
    {"role": "user", "content": 'Is llama-3 "good" at C++?'},
    {"role": "assistant", "content": "它很好用, 100%"},
]
WRITER = """
import sys
from tpuchat.session.conversation import Conversation
from tpuchat.store.history import Chat, History
conversation = Conversation(History(), Chat())
for number in range(int(sys.argv[1])):
    conversation.add("user", f"prompt {number}", conversation.chat.leaf_id)
    conversation.save()
    print(conversation.chat.id, number, flush=True)
"""


def saved_chat(history, *texts):
    conversation = Conversation(history, Chat())
    for text in texts:
        conversation.add("user", text, conversation.chat.leaf_id)
    conversation.save()
    return conversation


def test_a_database_of_format_1_opens_whole():
    shutil.copy(ROOT / "tests/fixtures/history-format-1.db", paths.history_file())
    [hit] = search(history := History(), "Italy")
    conversation = Conversation(history, hit.chat)
    assert (hit.chat.system, len(conversation.messages)) == ("Be brief.", 7)
    assert [one.content for one in conversation.siblings(conversation.branch[2])] == ["And of Spain?", "And of Italy?"]
    reply = conversation.reply(conversation.branch[-1])
    assert (reply.text, reply.sampling.seed, reply.setup.dtype) == (conversation.branch[-1].content, 7, "bfloat16")
    assert [odds.id for odds in reply.logprobs] == reply.token_ids != []


def test_migrations_run_in_order_and_a_failed_one_changes_nothing(monkeypatch):
    saved_chat(History(), "kept")
    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, ["CREATE TABLE later (x)"], ["NOT SQL"]])
    refusal(History)
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, ["CREATE TABLE later (x)"], ["INSERT INTO later VALUES (7)"]])
    assert History().rows("SELECT x, title, user_version FROM later, chats, pragma_user_version") == [
        (7, "kept", len(released) + 2)
    ]


@pytest.mark.parametrize("text", ["llama-3", '"', "C++", "很好", "LLAMA", "%", "好用, 1"])
def test_what_is_searched_for_is_text_and_never_syntax(text):
    history = History()
    wanted = saved_chat(history, "first", *(message["content"] for message in MESSAGES))
    saved_chat(history, "something else")
    assert [hit.chat.id for hit in search(history, text)] == [wanted.chat.id]
    history.delete(wanted.chat.id)
    assert search(history, text) == []


def test_two_apps_write_at_once_and_a_kill_loses_no_saved_prompt():
    killed, other = (
        subprocess.Popen([sys.executable, "-c", WRITER, count], stdout=subprocess.PIPE, text=True)
        for count in ("1000000", "100")
    )
    other_id = other.communicate()[0].split()[0]
    said = killed.stdout.readline()
    killed.kill()
    killed_id, last = (said + killed.stdout.read()).split("\n")[-2].split()  # The kill may cut the last line short.
    killed.wait()
    history = History()
    assert history.rows("PRAGMA integrity_check") == [("ok",)]
    assert len(history.messages(other_id)) == 100
    assert len(history.messages(killed_id)) > int(last)


def newer(path):
    History().close()
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (newer, "has format 99"),
        (lambda path: path.write_bytes(b"not a database" * 99), "is damaged"),
        (lambda path: sqlite3.connect(path).execute("CREATE TABLE theirs (x)").connection.close(), "another program's"),
    ],
)
async def test_a_history_that_cannot_be_used_is_left_as_it_is_and_the_chat_goes_on(warm, spoil, message):
    spoil(paths.history_file())
    before = paths.history_file().read_bytes()
    assert message in tpuchat("history", "list", status=1).stderr
    async with chatting(**warm, max_new_tokens=2) as chat:
        assert (await chat.say("w9")).finish_reason == "length"
        assert message in chat.observer.notices[0]
    assert paths.history_file().read_bytes() == before


def test_a_full_disk_is_reported_and_what_was_unsaved_is_saved_later():
    session = chatter()
    session.history.rows("PRAGMA max_page_count = 1")
    session.send("long " * 50_000)
    assert "Free some space" in session.observer.notices[0]
    session.history.rows("PRAGMA max_page_count = 100000")
    session.send("short")
    assert [len(one.content) for one in History().messages(session.conversation.chat.id)] == [250_000, 0, 5, 0]


def test_a_history_that_stays_locked_is_reported_as_busy():
    history = History()
    history.rows("PRAGMA busy_timeout = 0")
    with History().writing():
        message = refusal(history.save, Chat())
    assert "is busy" in message
    assert "permissions" not in message


def test_other_users_cannot_read_the_history():
    saved_chat(History(), "secret")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (paths.history_file(), paths.history_file().parent)] == [
        0o600,
        0o700,
    ]


async def test_branches_survive_an_export_which_holds_all_that_makes_a_reply_again(warm, tmp_path):
    async with chatting(**warm, max_new_tokens=6, temperature=2) as chat:
        first = await chat.say("w9")
        await chat.finished(chat.regenerate())
        chat.edit(chat.conversation.branch[0], "w10")
        await chat.finished(chat.conversation.branch[-1])
        chat.tree.step_sibling(chat.conversation.branch[0], -1)
        assert chat.tree.step_sibling(chat.conversation.branch[1], -1).content == first.text
        tpuchat("history", "export", chat.conversation.chat.id[:6], "-o", tmp_path / "chat.json")
        [copy] = tpuchat_json("history", "import", tmp_path / "chat.json")
        exported = tpuchat_json("history", "export", copy["id"])
        assert [message["content"] for message in exported["messages"]] == ["w9", first.text]
        assert [node["role"] for node in exported["tree"]] == ["user", "assistant", "assistant", "user", "assistant"]
        record = exported["tree"][1]["reply"]
        assert record["setup"].keys() >= {"model", "revision", "dtype", "chip", "tp_size", "tp_plan", "versions"}
        await chat.change(record["sampling"])
        assert (await chat.finished(chat.regenerate())).token_ids == first.token_ids
    assert first.text in tpuchat("history", "export", copy["id"]).stdout
    assert (
        "exists, and was left as it is"
        in tpuchat("history", "export", copy["id"], "-o", tmp_path / "chat.json", status=2).stderr
    )
    tpuchat("history", "rename", copy["id"], "Kept")
    tpuchat("history", "delete", chat.conversation.chat.id)
    assert [one["title"] for one in tpuchat_json("history", "search", "w10")] == ["Kept"]


def test_an_ascii_locale_prints_any_text():
    saved_chat(History(), "它很好用")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert tpuchat_json("history", "list", env=ascii_only)[0]["title"] == "它很好用"
