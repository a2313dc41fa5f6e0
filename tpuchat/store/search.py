"""Finds chats by any substring of their messages. The user's text is never treated as query syntax."""

from msgspec import Struct

from tpuchat.store.history import Chat, History
from tpuchat.text import one_line

_TRIGRAM = 3
_RECENT_MESSAGES = 2000
_MATCHES = """SELECT chat_id, id, number FROM messages WHERE number IN
    (SELECT rowid FROM search WHERE search MATCH ?1 AND rowid < ?2 ORDER BY rowid DESC LIMIT ?3) ORDER BY number DESC"""
_RECENT_MATCHES = """SELECT chat_id, id, number FROM messages
    WHERE number > (SELECT max(number) FROM messages) - ?1 - ?2 AND number <= (SELECT max(number) FROM messages) - ?2
    AND instr(lower(content), ?3) ORDER BY number DESC"""


class Hit(Struct):
    """A chat that matches a search."""

    chat: Chat
    message_id: str | None  # None when only the title matches.
    excerpt: str


def search(history: History, text: str, limit: int = 50) -> list[Hit]:
    """Return up to `limit` chats that contain `text`, ignoring case, each with its newest matching message."""
    text = text.replace("\0", "").encode(errors="ignore").decode().strip()
    if not text:
        return [Hit(chat, None, "") for chat in history.chats(limit)]
    found: dict[str, str | None] = {}
    # Text shorter than a trigram can match thousands of trigrams, which makes the index slow. Such text is common, so
    # scanning the newest messages first usually fills the list sooner.
    skipped = 0
    while len(text) < _TRIGRAM and len(found) < limit:
        rows = history.rows(_RECENT_MATCHES, _RECENT_MESSAGES, skipped, text.lower())
        for chat_id, message_id, _ in rows:
            found.setdefault(chat_id, message_id)
        if not rows:
            break
        skipped += _RECENT_MESSAGES
    query = _query(history, text) if len(found) < limit else ""
    before = 2**63 - 1
    while query and len(found) < limit and (rows := history.rows(_MATCHES, query, before, _RECENT_MESSAGES)):
        for chat_id, message_id, _ in rows:
            found.setdefault(chat_id, message_id)
        before = rows[-1][-1]
    for (chat_id,) in history.rows("SELECT id FROM chats WHERE instr(lower(title), lower(?)) LIMIT ?", text, limit):
        found.setdefault(chat_id, None)
    return [
        Hit(history.chat(chat_id), message_id, _excerpt(history, message_id, text))
        for chat_id, message_id in list(found.items())[:limit]
    ]


def _query(history: History, text: str) -> str:
    """Build an FTS5 query for `text`. Text shorter than a trigram matches every trigram that starts with it."""
    phrases = [text]
    if len(text) < _TRIGRAM:
        rows = history.rows("SELECT term FROM trigrams WHERE term >= ?1 AND term < ?1 || char(1114111)", text.lower())
        phrases = [term for (term,) in rows]
    return " OR ".join('"' + phrase.replace('"', '""') + '"' for phrase in phrases)


def _excerpt(history: History, message_id: str | None, text: str) -> str:
    for (content,) in history.rows("SELECT content FROM messages WHERE id = ?", message_id):
        start = max(0, content.lower().find(text.lower()) - 24)
        return ("…" if start else "") + one_line(content[start:], 120)
    return ""
