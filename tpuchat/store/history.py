"""Reads and writes saved chats, their messages and their replies."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from tpuchat import paths
from tpuchat.errors import BadInput
from tpuchat.protocol.records import Reply, Role
from tpuchat.store import schema

_PROMPTS_RECALLED = 200
_CHAT_COLUMNS = "chats.id, title, model, system, leaf_id, chats.created_at, updated_at, settings"


class Chat(Struct):
    id: str = field(default_factory=lambda: secrets.token_hex(5))
    title: str = ""
    model: str = ""
    system: str | None = None
    leaf_id: str | None = None  # The end of the branch that is shown.
    created_at: float = field(default_factory=time.time)
    updated_at: float = field(default_factory=time.time)
    settings: dict[str, Any] | None = None  # None if they are not known, as for a chat that was imported.


class Message(Struct):
    role: Role
    content: str
    parent_id: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created_at: float = field(default_factory=time.time)


class History:
    """The SQLite database of saved chats. Database errors are raised as Failure."""

    def __init__(self, path: Path | None = None) -> None:
        """Open the database at `path`, or else the user's own. With `schema.IN_MEMORY`, nothing reaches the disk."""
        self.path = path or paths.history_file()
        self._database = schema.connect(self.path)

    def close(self) -> None:
        self._database.close()

    def rows(self, query: str, *values: object) -> list[Any]:
        """Run one SQL statement and return its rows."""
        with schema.translate_errors(self.path):
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Run the block in one transaction. A nested block joins the outer transaction."""
        if self._database.in_transaction:
            yield
            return
        with schema.translate_errors(self.path), schema.transaction(self._database):
            yield

    def save(self, chat: Chat, new_messages: Sequence[Message] = ()) -> None:
        """Add the chat and the messages, all or nothing. Any of them that is stored already stays as it is."""
        with self.writing():
            self.rows("INSERT OR IGNORE INTO chats VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *_row(chat))
            self._database.executemany(
                """INSERT INTO messages (chat_id, role, content, parent_id, id, created_at) VALUES (?, ?, ?, ?, ?, ?)
                ON CONFLICT (id) DO NOTHING""",
                [(chat.id, *msgspec.structs.astuple(message)) for message in new_messages],
            )

    def update(self, chat: Chat, before: Chat) -> bool:
        """Write the fields and settings in which `chat` differs from `before`. Return False if it has been deleted.

        The rest is left alone, since another client may have changed it.
        """
        with self.writing():
            if not (rows := self.rows(f"SELECT {_CHAT_COLUMNS} FROM chats WHERE id = ?", chat.id)):
                return False
            stored = _chat(rows[0])
            for name in ("model", "system", "leaf_id", "updated_at"):
                if getattr(chat, name) != getattr(before, name):
                    setattr(stored, name, getattr(chat, name))
            if chat.settings != before.settings:
                new, old = chat.settings or {}, before.settings or {}
                changes = {name: new.get(name) for name in new | old if new.get(name) != old.get(name)}
                merged = (stored.settings or {}) | changes
                stored.settings = {name: value for name, value in merged.items() if value is not None}
            self.rows(
                "UPDATE chats SET model = ?3, system = ?4, leaf_id = ?5, updated_at = ?7, settings = ?8 WHERE id = ?1",
                *_row(stored),
            )
            return True

    def save_reply(self, message_id: str, reply: Reply) -> None:
        """Store a reply so far. A finished reply is never overwritten, so no later write can shorten it."""
        with self.writing():
            if self.rows("SELECT 1 FROM replies WHERE message_id = ? AND finished", message_id):
                return
            self.rows("UPDATE messages SET content = ?1 WHERE id = ?2 AND content != ?1", reply.text, message_id)
            self.rows(
                "REPLACE INTO replies SELECT id, ?, ? FROM messages WHERE id = ?",
                reply.finish_reason is not None,
                msgspec.json.encode(reply),
                message_id,
            )

    def reply(self, message_id: str) -> Reply | None:
        rows = self.rows("SELECT json FROM replies WHERE message_id = ?", message_id)
        return msgspec.json.decode(rows[0][0], type=Reply) if rows else None

    def messages(self, chat_id: str) -> list[Message]:
        """Return the messages of every branch, oldest first, so that a parent comes before its children."""
        query = "SELECT role, content, parent_id, id, created_at FROM messages WHERE chat_id = ? ORDER BY number"
        return [Message(*row) for row in self.rows(query, chat_id)]

    def chats(self, limit: int = -1) -> list[Chat]:
        """Return up to `limit` chats, most recently used first. A limit of -1 returns all of them."""
        query = f"SELECT {_CHAT_COLUMNS} FROM chats ORDER BY updated_at DESC LIMIT ?"
        return [_chat(row) for row in self.rows(query, limit)]

    def latest_chat(self) -> Chat | None:
        """Return the most recently used chat, passing over those whose only prompt was refused."""
        rows = self.rows(f"SELECT {_CHAT_COLUMNS} FROM chats WHERE leaf_id NOT NULL ORDER BY updated_at DESC LIMIT 1")
        return _chat(rows[0]) if rows else None

    def chat(self, id_or_prefix: str) -> Chat:
        """Return the chat whose id starts with this text. Raise BadInput unless there is exactly one."""
        # char(1114111) is the highest code point, so this range is a prefix match that can use the index.
        query = f"SELECT {_CHAT_COLUMNS} FROM chats WHERE id >= ?1 AND id < ?1 || char(1114111) LIMIT 2"
        rows = self.rows(query, id_or_prefix) if id_or_prefix.isascii() and id_or_prefix else []
        if len(rows) != 1:
            cause = "Several chats begin with" if rows else "No chat has the id"
            raise BadInput(f"{cause} {id_or_prefix!r}.", "`tpuchat history list` shows the ids.")
        return _chat(rows[0])

    def models(self) -> list[str]:
        """Return the models of the saved chats that have a reply. A refused model has none, so it is left out."""
        # A chat may name an adapter as its model, or the folder of a run whose checkpoint was loaded.
        query = """
            SELECT name FROM (SELECT DISTINCT model AS name FROM chats) WHERE EXISTS (
                SELECT 1 FROM chats
                CROSS JOIN messages ON chat_id = chats.id
                CROSS JOIN replies ON message_id = messages.id
                WHERE model = name AND (
                    instr(json_extract(CAST(replies.json AS TEXT), '$.setup.model') || '/', name || '/') = 1
                    OR instr(json_extract(CAST(replies.json AS TEXT), '$.setup.adapter') || '/', name || '/') = 1))
            ORDER BY name"""
        return [model for (model,) in self.rows(query)]

    def rename(self, chat_id: str, title: str) -> None:
        self.rows("UPDATE chats SET title = ? WHERE id = ?", title, chat_id)

    def delete(self, chat_id: str) -> None:
        self.rows("DELETE FROM chats WHERE id = ?", chat_id)

    def delete_message(self, message_id: str) -> None:
        self.rows("DELETE FROM messages WHERE id = ?", message_id)

    def recent_prompts(self) -> list[str]:
        """Return the user's most recent messages, oldest first and without duplicates."""
        query = "SELECT content FROM messages WHERE role = 'user' ORDER BY number DESC LIMIT ?"
        rows = self.rows(query, _PROMPTS_RECALLED)
        return list(dict.fromkeys(content for (content,) in rows))[::-1]


def _row(chat: Chat) -> tuple[object, ...]:
    *plain, settings = msgspec.structs.astuple(chat)
    return *plain, None if settings is None else msgspec.json.encode(settings).decode()


def _chat(row: Any) -> Chat:
    *plain, settings = row
    return Chat(*plain, settings and msgspec.json.decode(settings))  # type: ignore[call-arg]
