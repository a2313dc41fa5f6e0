"""The log files. They are only ever appended to, and one that has grown large is moved to NAME.1."""

import logging
import os
import traceback
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tpuchat import paths
from tpuchat.errors import Failure, unexpected
from tpuchat.protocol.records import Problem

MAX_BYTES = 4 * 1024**2


def open_to_append(path: Path) -> BinaryIO:
    with suppress(FileNotFoundError):
        if path.stat().st_size > MAX_BYTES:
            path.replace(f"{path}.1")
    return path.open("ab", buffering=0)


def append(path: Path, data: bytes) -> None:
    """Add to a log. On a full disk the data is dropped, since no work should fail for the sake of its log."""
    with suppress(OSError), open_to_append(path) as log:
        log.write(data)


def start_logging(who: str, path: Path | None = None) -> None:
    """Send this process's log records to the log at `path`, or else to stderr."""
    handler = _Appender(path) if path else logging.StreamHandler()
    line = f"%(asctime)s {who} %(name)s: %(message)s"
    logging.basicConfig(format=line, datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler])
    logging.getLogger("tpuchat").setLevel(logging.INFO)


class _Appender(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        append(self._path, f"{self.format(record)}\n".encode(errors="backslashreplace"))


def tail(path: Path, lines: int, start: int = 0) -> list[str]:
    """Return the last lines of a log after the byte `start`, or an empty list if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - 400 * lines))
            return file.read().decode(errors="replace").splitlines()[-lines:]
    except OSError:
        return []


def client_problem(error: BaseException) -> Problem:
    """Return what to show for any exception in a client. The traceback of an unexpected one goes to its log."""
    if isinstance(error, Failure):
        return error.problem
    try:
        log = paths.client_log_file()
    except Failure as failure:
        return failure.problem
    append(log, "".join(traceback.format_exception(error)).encode(errors="backslashreplace"))
    return unexpected(error, "tpuchat", log)
