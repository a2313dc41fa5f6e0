"""Importing chats: what is kept, and how the history is shared meanwhile."""

import json
import signal

import pytest
from click.testing import CliRunner

from tests.config.test_transcripts import HI, YO, lines
from tests.store.test_history import saved_chat
from tests.support.driving import chatter, refusal, tpuchat, tpuchat_json
from tpuchat.cli import cli
from tpuchat.config.transcripts import read_turns
from tpuchat.session import archive, bulk_save, importing
from tpuchat.store.history import Chat, History
from tpuchat.store.search import search

REASONED = [HI, YO | {"reasoning_content": "two and two"}]


@pytest.fixture
def file(tmp_path):
    """A file of two chats, which takes ten steps to save."""
    (tmp_path / "chats").write_text(lines(REASONED * 2, REASONED * 2))
    return tmp_path / "chats"


@pytest.fixture
def stepwise(monkeypatch):
    """Each step has a transaction of its own."""
    monkeypatch.setattr(bulk_save, "TRANSACTION_SECONDS", 0)
    monkeypatch.setattr(bulk_save, "PAUSE_SECONDS", 0)


def impatient_history():
    history = History()
    history.rows("PRAGMA busy_timeout = 0")
    return history


def count(table):
    return History().rows(f"SELECT count(*) FROM {table}")[0][0]


def test_a_system_prompt_and_reasoning_survive_an_import_an_export_and_another_import(tmp_path):
    (tmp_path / "chat").write_text(lines({"system": "Arr.", "settings": {"model_id": "a/b"}, "messages": REASONED}))
    [first] = tpuchat_json("history", "import", tmp_path / "chat")
    tpuchat("history", "export", first["id"], "-o", tmp_path / "X.JSON")
    exported = json.loads((tmp_path / "X.JSON").read_text())
    assert exported["messages"] == [{"role": "system", "content": "Arr."}, HI, YO]
    assert (exported["model"], exported["tree"][1]["reply"]["reasoning"]) == ("a/b", "two and two")
    [second] = tpuchat_json("history", "import", tmp_path / "X.JSON")
    assert tpuchat("history", "show", second["id"]).stdout == (
        "# hi\n\n## System\n\nArr.\n\n## User\n\nhi\n\n## Assistant\n\n"
        "<details><summary>Reasoning</summary>\n\ntwo and two\n\n</details>\n\n它很好用\n"
    )


def test_messages_to_start_from_keep_their_reasoning(tmp_path):
    (tmp_path / "chat").write_text(lines(REASONED))
    session = chatter()
    session.tree.add_turns(read_turns(tmp_path / "chat"))
    session.conversation.save()
    reply = History().reply(session.conversation.chat.leaf_id)
    assert (reply.text, reply.reasoning) == (YO["content"], "two and two")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tpuchat_format": 2}, "has format 2"),
        ({"created_at": float("nan")}, "is damaged"),
        ({"title": "\ud800"}, "is damaged"),
    ],
)
def test_a_bad_export_is_named_by_its_line_and_nothing_is_added(tmp_path, change, message):
    export = json.loads(archive.to_json(saved_chat(History(), "kept")))
    (tmp_path / "chats").write_text(f"{json.dumps(export)}\n{json.dumps(export | change)}")
    assert (
        f"line 2 of {tmp_path / 'chats'} {message}" in tpuchat("history", "import", tmp_path / "chats", status=2).stderr
    )
    assert count("chats") == 1


def test_progress_goes_to_stderr(file, stepwise):
    result = CliRunner().invoke(cli, ["history", "import", str(file), "--json"])
    assert "Importing 2 chats, 50%" in result.stderr
    assert len(json.loads(result.stdout)) == 2


def test_others_can_write_in_the_middle_of_a_chat(file, stepwise):
    other, seen = impatient_history(), set()

    def write(_):
        other.save(Chat())
        seen.add(count("messages"))

    bulk_save.save_all(History(), importing.read(file), write)
    assert seen == set(range(8))
    assert count("replies") == 4


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_import_removes_what_it_added_in_steps_however_often_it_is_stopped(file, stepwise, stop):
    kept, removing = saved_chat(History(), "hi there").chat, []

    def interrupt(line):
        if line.startswith("Removing"):
            removing.append(count("messages"))
        if removing or line.endswith("70%"):
            signal.raise_signal(stop)

    with pytest.raises(KeyboardInterrupt):
        bulk_save.save_all(History(), importing.read(file), interrupt)
    assert set(removing) == set(range(1, 7))
    assert [hit.chat.id for hit in search(History(), "hi")] == [kept.id]
    assert (count("chats"), count("messages"), count("replies")) == (1, 1, 0)


def test_an_import_that_fills_the_disk_removes_what_it_added(file, stepwise):
    file.write_text(lines(REASONED, [HI | {"content": "long " * 200_000}]))
    history = History()
    history.rows("PRAGMA max_page_count = 100")
    assert "Free some space" in refusal(bulk_save.save_all, history, importing.read(file), print)
    assert (count("chats"), count("messages")) == (0, 0)


def test_chats_that_cannot_be_removed_are_named(file, stepwise):
    other, chats = History(), importing.read(file)
    message = refusal(bulk_save.save_all, impatient_history(), chats, lambda _: other.rows("BEGIN IMMEDIATE"))
    assert "is busy" in message
    assert f"1 chat of it could not be removed: {chats[0].chat.id}." in message


def test_a_new_chat_never_takes_the_id_of_a_saved_one(file):
    kept, chats = saved_chat(History(), "kept").chat, importing.read(file)
    chats[0].chat.id = chats[1].chat.id = kept.id
    bulk_save.save_all(History(), chats, print)
    assert sorted(len(History().messages(chat.id)) for chat in History().chats()) == [1, 4, 4]
