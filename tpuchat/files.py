"""Reads and writes the text files that users name, with errors that say what is wrong."""

import os
from pathlib import Path
from typing import BinaryIO

from tpuchat import text
from tpuchat.errors import BadInput
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS

MAX_MESSAGE_BYTES = 4 * MAX_MESSAGE_CHARACTERS


def read_text(path: Path, limit: int = MAX_MESSAGE_BYTES) -> str:
    try:
        with _expanded(path).open("rb") as file:
            return read_stream(file, str(path), limit)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_MESSAGE_BYTES) -> str:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise BadInput(f"{name} is over the limit of {limit:,} bytes.", "Give a part of it.")
    try:
        return text.decode(data)
    except ValueError as error:
        raise BadInput(f"Cannot read {name} as text: {error}.", "Save it as UTF-8.") from error


def write_new(path: Path, content: str) -> Path:
    """Write a new file and return its absolute path. An existing file is never overwritten."""
    try:
        with _expanded(path).open("x", encoding="utf-8", newline="") as file:
            file.write(content)
    except FileExistsError as error:
        raise BadInput(f"{path} exists, and was left as it is.", "Give another name.") from error
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.", "Check the folder and the disk.") from error
    return _expanded(path).absolute()


def typed_path(name: str) -> Path:
    """Return the path that a user typed in the app, without any quotes around it."""
    return Path(name.strip(" \"'"))


def _expanded(path: Path) -> Path:
    """Expand `~`. Unlike Path.expanduser, this does not raise for an unknown user name."""
    return Path(os.path.expanduser(path))
