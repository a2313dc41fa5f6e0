"""Finds the variables that a shell script or .env file sets or unsets. The file is parsed and never executed."""

import re
from collections.abc import Iterator
from itertools import groupby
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
# A word that is quoted as a whole, or whose value is. Only such a word is surely meant to span lines.
_WHOLLY_QUOTED = re.compile(rf"(?:[\w-]+\+?=)?(?:{_QUOTED})", re.DOTALL)
# Words that may come before an assignment in the same command.
_LEADING = ("export", "env", "declare", "readonly", "local", "typeset", "sudo", "if", "then", "else", "do", "ENV")
_Command = list[tuple[str, int]]  # Each word, with the number of its line.


class Setting(NamedTuple):
    """One assignment or `unset` of an environment variable."""

    name: str
    value: str | None  # None for `unset`.
    where: str = ""  # The file and line. Empty for the current environment.


def read(path: Path) -> list[Setting]:
    try:
        str(path).encode()
    except UnicodeEncodeError as error:  # The findings name the file, and JSON cannot hold such a name.
        raise BadInput(f"The path {path} holds bytes that are not UTF-8.", "Rename the file or its folder.") from error
    source = _SPACED.sub(r"\1=", read_text(path))
    # Blank out here-documents, but keep their newlines so that line numbers stay right.
    source = _HERE_DOCUMENT.sub(lambda text: text[1] + "\n" * (text[4] or "").count("\n"), source)
    # A line can be read twice, so only one setting is kept for each name and line.
    settings = (setting for command in _commands(source, path) for setting in _settings(command, path))
    return list({(setting.name, setting.where): setting for setting in settings}.values())


def _commands(source: str, path: Path) -> Iterator[_Command]:
    """Yield each command, and also each line that two loose quotes would hide.

    A shell reads all that lies between the apostrophes of `A=it's` and a later `B=it's` as one word, but a .env loader
    reads each of those lines as a setting.
    """
    lines = source.split("\n")
    command: _Command = []
    hidden: list[int] = []
    line, position = 1, 0
    for token in _TOKEN.finditer(source + "\n\n"):  # The last command ends here, even after a backslash.
        line, position = line + source.count("\n", position, token.start()), token.start()
        if token.lastgroup == "stray":
            raise BadInput(f"Line {line} of {path} opens a quote that is never closed.", "Close it, or remove it.")
        if token.lastgroup == "end":
            yield command
            yield from (alone for number in hidden for alone in _commands_on(lines[number - 1], number))
            command, hidden = [], []
        elif token.lastgroup == "word" and (word := token.group().replace("\\\n", "")):
            command.append((word, line))
            if "\n" in word and not _WHOLLY_QUOTED.fullmatch(word):
                hidden += range(line + 1, line + 1 + token.group().count("\n"))


def _commands_on(text: str, line: int) -> Iterator[_Command]:
    """Yield the commands of one line that is read by itself, ignoring any quote that it does not close."""
    for ends, tokens in groupby(_TOKEN.finditer(text), lambda token: token.lastgroup == "end"):
        if not ends:
            yield [(token.group(), line) for token in tokens if token.lastgroup == "word"]


def _settings(command: _Command, path: Path) -> Iterator[Setting]:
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
