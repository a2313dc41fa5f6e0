"""Reads a command's input from a file or from standard input."""

import sys
from pathlib import Path

from tpuchat.files import read_stream, read_text


def read_file_or_stdin(file: Path, limit: int) -> tuple[str, str]:
    """Return a file's text, and what messages call it. `-` stands for standard input."""
    if file == Path("-"):
        return read_stream(sys.stdin.buffer, "The piped input", limit), "the piped input"
    return read_text(file, limit), str(file)


def with_piped_input(prompt: str | None) -> str:
    """Return the prompt, after any text that is piped in."""
    piped = "" if sys.stdin is None or sys.stdin.isatty() else read_stream(sys.stdin.buffer, "The piped input")
    return "\n\n".join(part for part in (piped.rstrip("\n"), prompt) if part)
