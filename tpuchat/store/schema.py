"""Opens the history database, and migrates it to the current format."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tpuchat.errors import Failure

IN_MEMORY = Path(":memory:")
APPLICATION_ID = 0x74707563  # "tpuc"

# Append only: entry N takes a database from format N to N + 1, and is never edited once released.
MIGRATIONS: list[list[str]] = [
    [
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE chats (
            id TEXT PRIMARY KEY, title TEXT NOT NULL, model TEXT NOT NULL, system TEXT,
            leaf_id TEXT, created_at REAL NOT NULL, updated_at REAL NOT NULL)""",
        "CREATE INDEX chats_by_time ON chats (updated_at)",
        """CREATE TABLE messages (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
            chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, parent_id TEXT,
            role TEXT NOT NULL, content TEXT NOT NULL, created_at REAL NOT NULL)""",
        "CREATE INDEX messages_by_chat ON messages (chat_id)",
        # Replies have their own table, so that opening and searching a chat never read token lists.
        """CREATE TABLE replies (
            message_id TEXT PRIMARY KEY REFERENCES messages (id) ON DELETE CASCADE,
            finished INTEGER NOT NULL, json BLOB NOT NULL)""",
        # Trigrams match any substring in any script. Two spaces are appended to each message, so that its last two
        # characters also start a trigram and a short search can find them.
        "CREATE VIRTUAL TABLE search USING fts5 (content, content='', tokenize='trigram')",
        "CREATE VIRTUAL TABLE trigrams USING fts5vocab (search, 'row')",
        """CREATE TRIGGER index_new AFTER INSERT ON messages BEGIN
            INSERT INTO search (rowid, content) VALUES (new.number, new.content || '  '); END""",
        """CREATE TRIGGER index_changed AFTER UPDATE OF content ON messages BEGIN
            INSERT INTO search (search, rowid, content) VALUES ('delete', old.number, old.content || '  ');
            INSERT INTO search (rowid, content) VALUES (new.number, new.content || '  '); END""",
        """CREATE TRIGGER index_deleted AFTER DELETE ON messages BEGIN
            INSERT INTO search (search, rowid, content) VALUES ('delete', old.number, old.content || '  '); END""",
    ],
    ["ALTER TABLE chats ADD COLUMN settings TEXT"],
]


def connect(path: Path) -> sqlite3.Connection:
    """Open the database, creating or migrating it if needed. A foreign or newer database is left untouched."""
    with translate_errors(path):
        # Create the file with private permissions. Never open an existing one here: closing it would release the locks
        # that SQLite holds on it in this process.
        if path != IN_MEMORY and not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
        database = sqlite3.connect(path, timeout=15, isolation_level=None)
        version = _checked_version(database, path)  # Check before anything writes to the file.
        _use_write_ahead_log(database)
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA foreign_keys = ON")
        if version < len(MIGRATIONS):
            with transaction(database):
                # Read the version again under the lock, since another app may have just migrated.
                for migration in MIGRATIONS[_checked_version(database, path) :]:
                    for statement in migration:
                        database.execute(statement)
                database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        return database


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    try:
        database.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:
        # This switch ignores the busy time-out. If another app holds the lock, it is making the same switch.
        if error.sqlite_errorname != "SQLITE_BUSY":
            raise


def _checked_version(database: sqlite3.Connection, path: Path) -> int:
    version, owner, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if tables and owner != APPLICATION_ID:
        raise Failure(f"{path} is another program's database, and was left as it is.", "Move it away.")
    if version > len(MIGRATIONS):
        cause = f"{path} has format {version}, and this tpuchat reads up to {len(MIGRATIONS)}. It was left as it is."
        raise Failure(cause, "Upgrade tpuchat.")
    return int(version)


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Turn SQLite and file errors in the block into a Failure with a cause and a fix."""
    try:
        yield
    except OSError as error:
        raise Failure(f"Cannot open the history {path}: {error.strerror}.", "Check the folder and the disk.") from error
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            fix = "Move it away to start a new one; `sqlite3 FILE .recover` may rescue its chats."
            raise Failure(f"The history {path} is damaged, and was left as it is.", fix) from error
        if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            fix = "Try again when that program has finished, or close it."
            raise Failure(f"The history {path} is busy: another program keeps it locked.", fix) from error
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise Failure(f"Cannot write the history {path}: {error}.", "Free some space on that disk.") from error
        raise Failure(f"Cannot use the history {path}: {error}.", "Check its permissions, and try again.") from error
