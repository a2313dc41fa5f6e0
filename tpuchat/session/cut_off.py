"""Remembers which chat each app has open, so that `tpuchat --continue` can find one that was cut off.

A killed app cannot write anything, so each app keeps a locked file that is named after its chat, and removes it when
the user quits. The lock ends with the process. A file that nobody has locked therefore names a chat that was cut off.
None of this is worth an error: without the files, `--continue` opens the latest chat.
"""

import fcntl
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tpuchat import paths
from tpuchat.errors import Failure
from tpuchat.store.history import Chat, History


class OpenChatMarker:
    """The file that says which chat this app has open."""

    def __init__(self, chat_id: str) -> None:
        self._left_before_start = _abandoned_markers()
        self._file: BinaryIO | None = None
        self.move_to(chat_id)

    def move_to(self, chat_id: str) -> None:
        """Record that this chat is now open, and so no longer cut off."""
        self._remove()
        stem = chat_id.encode().hex()  # An imported chat's id may hold any character.
        _delete(marker for marker in self._left_before_start if marker.stem == stem)
        with suppress(OSError, Failure):
            self._file = (paths.open_chats_folder() / f"{stem}.{secrets.token_hex(4)}").open("wb")
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def quit(self, has_chatted: bool) -> None:
        """Record that the user quit. If they had a chat open, they have moved on from any that was cut off."""
        self._remove()
        if has_chatted:
            _delete(self._left_before_start)

    def _remove(self) -> None:
        if self._file:
            with suppress(OSError), self._file:
                Path(self._file.name).unlink()
        self._file = None


def cut_off_chat(history: History) -> Chat | None:
    """Return the most recently used chat whose app ended without the user quitting it, if there is one."""
    found: list[tuple[float, Chat]] = []
    for marker in _abandoned_markers():
        with suppress(OSError, ValueError, Failure):  # The chat may be empty, and so never saved, or deleted.
            chat = history.chat(bytes.fromhex(marker.stem).decode())
            if chat.leaf_id:
                found.append((max(chat.updated_at, marker.stat().st_mtime), chat))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _delete(markers: Iterable[Path]) -> None:
    for marker in markers:
        with suppress(OSError):
            marker.unlink()


def _abandoned_markers() -> list[Path]:
    abandoned = []
    with suppress(OSError, Failure):
        for marker in paths.open_chats_folder().iterdir():
            with suppress(OSError), marker.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # This raises while the app is running.
                abandoned.append(marker)
    return abandoned
