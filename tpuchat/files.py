"""Reads and writes the text files that users name, with errors that say what is wrong."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tpuchat import text
from tpuchat.errors import BadInput
from tpuchat.protocol.options import MAX_MESSAGE_CHARACTERS

MAX_MESSAGE_BYTES = 4 * MAX_MESSAGE_CHARACTERS
_SIGNATURES = {  # How the well-known kinds of binary file begin. No UTF-8 text that a person would write begins so.
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,32}\0|RIFF....WEBP|II\*\0|MM\0\*|\0...ftyp(avif|hei|mif)",
    "audio or video": rb"RIFF....(WAVE|AVI )|ID3[\x02-\x04]|OggS\0|fLaC[\0\x80]|\x1aE\xdf\xa3|\0...ftyp",
    "a PDF": rb"%PDF-\d\.\d[\r\n]",
    "an archive": rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\(\xb5/\xfd",
    "a file of tensors": rb'GGUF.\0|\x93NUMPY|....\0\0\0\0\{"',
}
_ADVICE = {
    "an image": "Images are not supported. Give a text file.",
    "audio or video": "Audio and video are not supported. Give a text file.",
    "a PDF": "PDFs are not supported. Extract its text first, for example with pdftotext.",
    "an archive": "Archives, which include Word and Excel files, are not supported. Give a text file.",
    "a file of tensors": "Give a text file.",
}


def read_text(path: Path, limit: int = MAX_MESSAGE_BYTES) -> str:
    try:
        with _expanded(path).open("rb") as file:
            return read_stream(file, str(path), limit)
    except IsADirectoryError as error:
        raise BadInput(f"Cannot read {path}: it is a folder.", "Give a text file.") from error
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error


def read_setting_file(path: Path, what: str, how_to_unset: str, limit: int = MAX_MESSAGE_BYTES) -> str:
    """Read a file that a setting names, and that is read again for each reply. `what` is as in "a chat template"."""
    with suppress(OSError):  # read_text explains what is wrong with the path.
        if path.is_fifo():
            raise BadInput(f"{path} is a pipe, and {what} is read again for each reply.", "Give a file.")
    try:
        return read_text(path, limit)
    except BadInput as error:  # The name may come from a saved chat or the config, so say how to be rid of it.
        raise BadInput(error.problem.cause, f"{error.problem.fix} {how_to_unset}") from error


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_MESSAGE_BYTES) -> str:
    data = stream.read(limit + 1)
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            raise BadInput(f"{name} is {kind}, not text.", _ADVICE[kind])
    if len(data) > limit:
        raise BadInput(f"{name} is over the limit of {limit:,} bytes.", "Give a part of it.")
    try:
        return text.decode(data)
    except ValueError as error:
        raise BadInput(f"Cannot read {name} as text: {error}.", "Give a text file that is saved as UTF-8.") from error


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
