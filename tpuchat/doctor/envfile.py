"""Finds the variables that a shell script or .env file sets or unsets. The file is parsed and never executed."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tpuchat.errors import BadInput
from tpuchat.files import read_text

# Shell text that may contain spaces: a quoted string, an escaped character or a command substitution.
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`"""
_TOKEN = re.compile(
    rf"""(?P<comment>\#[^\n]*)|(?P<end>[\n;&|(){{}}](?<!\$\{{))|(?P<word>(?:{_QUOTED}|\$\{{[^}}]*\}}|[^\s;&|()'"])+)|(?P<stray>['"])""",
    re.DOTALL,
)
_HERE_DOCUMENT = re.compile(r"(<<-?\s*(['\"]?)(\w+)\2[^\n]*\n)(.*?\n)??[ \t]*\3[ \t]*$", re.DOTALL | re.MULTILINE)
# .env files allow spaces around the equals sign.
_SPACED = re.compile(r"^([ \t]*(?:export[ \t]+)?[A-Za-z_]\w*)[ \t]+=[ \t]*", re.MULTILINE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=(.*)", re.DOTALL)
# Words that may come before an assignment in the same command.
_LEADING = ("export", "env", "declare", "readonly", "local", "typeset", "sudo", "if", "then", "else", "do", "ENV")


class Setting(NamedTuple):
    """One assignment or `unset` of an environment variable."""

    name: str
    value: str | None  # None for `unset`.
    where: str = ""  # The file and line. Empty for the current environment.


def read(path: Path) -> list[Setting]:
    source = _SPACED.sub(r"\1=", read_text(path))
    # Blank out here-documents, but keep their newlines so that line numbers stay right.
    source = _HERE_DOCUMENT.sub(lambda text: text[1] + "\n" * (text[4] or "").count("\n"), source)
    return [setting for command in _commands(source, path) for setting in _settings(command, path)]


def _commands(source: str, path: Path) -> Iterator[list[tuple[str, int]]]:
    """Yield each command as a list of its words and their line numbers."""
    command: list[tuple[str, int]] = []
    line, position = 1, 0
    for token in _TOKEN.finditer(source):
        line, position = line + source.count("\n", position, token.start()), token.start()
        if token.lastgroup == "stray":
            raise BadInput(f"Line {line} of {path} opens a quote that is never closed.", "Close it, or remove it.")
        if token.lastgroup == "end":
            yield command
            command = []
        elif token.lastgroup == "word" and (word := token.group().replace("\\\n", "")):
            command.append((word, line))
    yield command


def _settings(command: list[tuple[str, int]], path: Path) -> Iterator[Setting]:
    unsetting = False
    for word, line in command:
        # Remove the quotes.
        word = re.sub(r"""'([^']*)'|"((?:\\.|[^"\\])*)\"""", lambda part: part[1] or part[2] or "", word)
        where = f"{path}, line {line}"
        if word == "unset":
            unsetting = True
        elif word in _LEADING or word.startswith("-"):
            continue
        elif unsetting:
            yield Setting(word, None, where)
        elif assignment := _ASSIGNMENT.fullmatch(word):
            yield Setting(assignment[1], assignment[2], where)
        else:
            return  # The rest are a program's arguments.
