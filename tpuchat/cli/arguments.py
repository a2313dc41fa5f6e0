"""Types for command-line arguments, which refuse what could not be stored, sent or printed as JSON."""

import click

from tpuchat.text import one_line

_LARGEST_NUMBER = 2**63 - 1  # SQLite and the messages to the engine hold no larger integer.
_LONGEST_PATH = 4095
_LONGEST_FILE_NAME = 255


def count(value: str) -> int:
    """Return a whole number from 1 up. Unlike a click.IntRange, this keeps the huge upper limit out of the help."""
    return _whole_number(value, least=1)


def index(value: str) -> int:
    """Return a whole number from 0 up."""
    return _whole_number(value, least=0)


def _whole_number(value: str, least: int) -> int:
    if (number := click.IntRange(least)(value)) > _LARGEST_NUMBER:
        raise click.BadParameter(f"{one_line(value, 40)} is too large.")
    return number


def utf8(value: str) -> str:
    """Return the argument. Python keeps bytes that it cannot decode as lone surrogates, and those are refused."""
    try:
        value.encode()
    except UnicodeEncodeError:
        cause = f"{one_line(ascii(value), 60)} holds bytes that are not UTF-8."
        raise click.BadParameter(f"{cause} Set your terminal and locale to UTF-8, and type it again.") from None
    return value


def name(value: str) -> str:
    """Return text that is to become part of a path or a URL, if it is short enough for both."""
    encoded = utf8(value).encode()
    if len(encoded) > _LONGEST_PATH or any(len(part) > _LONGEST_FILE_NAME for part in encoded.split(b"/")):
        limits = f"{_LONGEST_PATH:,} bytes, and {_LONGEST_FILE_NAME} between slashes"
        raise click.BadParameter(f"{one_line(value, 40)!r} is too long. Give at most {limits}.")
    return value
