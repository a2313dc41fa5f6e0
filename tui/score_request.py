"""Reads what follows `/score`: a file or some text, and options such as `against=MODEL`.

Options come first, or on either side of a file. Text runs to the end of the line, whatever it holds.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tpuchat.config.settings import Values
from tpuchat.errors import BadInput, nearest
from tpuchat.files import typed_path
from tpuchat.session.sides import parse_side
from tpuchat.session.windows import Windowing

OPTIONS = {
    "against": "Compare with a model, or with a setting such as against=quantize=int8",
    "run": "Score every checkpoint in a training run's folder",
    "window": "Tokens read at once (default: 2048, or the context)",
    "stride": "New tokens in each later window (default: all)",
    "limit": "Score only the first N records",
}
_END_OF_OPTIONS = "--"
_WORD = re.compile(r"""(?:"[^"\n]*"|'[^'\n]*'|\S)+""")
_QUOTED = re.compile(r"""(?:^|(?<==))(["'])(.*)\1$""")
_LIKE_AN_OPTION = re.compile(r"\w+=")
_LIKE_A_FLAG = re.compile(r"--?[a-z]")
_LIKE_A_PATH = re.compile(r"(~|\.{0,2})/\S+|\S+\.(txt|md|json|jsonl|ndjson|csv)", re.IGNORECASE)
_LONGEST_WITH_A_FILE = 8192
_MOST_DIGITS = 9


class ScoreRequest(NamedTuple):
    """With neither a file nor text, the open chat is to be scored."""

    file: Path | None
    text: str
    against: Values
    run: str
    windowing: Windowing
    limit: int | None


def parse(line: str) -> ScoreRequest:
    options, file, text = _split(line)
    if file and os.path.isdir(os.path.expanduser(file)):
        raise BadInput(f"{file} is a folder, not a text.", f"To score its checkpoints, write /score FILE run={file}.")
    given: dict[str, str] = {}
    against = []
    for name, _, value in (option.partition("=") for option in options):
        if _LIKE_A_FLAG.match(name):
            fix = "Its options are written as in against=MODEL, run=FOLDER or window=512. /model changes the model."
            raise BadInput(f"/score takes no flags such as {name}.", fix)
        if name not in OPTIONS:
            fix = f"To compare with a setting, write against={name}={value}. The options are {', '.join(OPTIONS)}."
            raise BadInput(f"/score has no option {name}.", nearest(name, OPTIONS, fix))
        if not (value := _QUOTED.sub(r"\2", value)):
            raise BadInput(f"The option {name}= has no value.", "Write one straight after the equals sign.")
        if name in given:
            raise BadInput(f"The option {name}= is given twice.", "Give it once.")
        if name == "against":
            against.append(value)
        else:
            given[name] = value
    windowing = Windowing(_count(given, "window"), _count(given, "stride"))
    windowing.check()
    return ScoreRequest(file, text, parse_side(against), given.get("run", ""), windowing, _count(given, "limit"))


def may_take_an_option(start: str) -> bool:
    """Return whether an option can follow this start of a line, which it cannot once text has begun."""
    return not _split(start)[2]


def _split(line: str) -> tuple[list[str], Path | None, str]:
    """Return the options, the file and the text."""
    options, rest = [], line.strip()
    while (word := _WORD.match(rest)) and _LIKE_AN_OPTION.match(word[0]) and word[0].partition("=")[0] in OPTIONS:
        options.append(word[0])
        rest = rest[word.end() :].lstrip()
    if word and word[0] == _END_OF_OPTIONS:
        return options, None, rest[word.end() :].lstrip()
    if "\n" in rest or len(rest) > _LONGEST_WITH_A_FILE:
        return options, None, rest
    # A file's name may have spaces and equals signs, so the longest run of words that names one is taken.
    words = list(_WORD.finditer(rest))
    for end in range(len(words), 0, -1):
        if _is_path(name := rest[: words[end - 1].end()]):
            return options + [word[0] for word in words[end:]], typed_path(name), ""
        if not _LIKE_AN_OPTION.match(words[end - 1][0]):
            break
    if len(words) > 1 and _is_path(words[-1][0]) and all(_LIKE_AN_OPTION.match(word[0]) for word in words[:-1]):
        return options + [word[0] for word in words[:-1]], typed_path(words[-1][0]), ""  # One is misspelt.
    if flag := _flag_beside_a_file([word[0] for word in words if not _LIKE_AN_OPTION.match(word[0])]):
        return [*options, flag], None, ""  # `parse` refuses it. Completion comes here too, so this must not raise.
    return options, None, rest


def _flag_beside_a_file(words: list[str]) -> str | None:
    """Find the flag in a line that is written as for `tpuchat score`, which would otherwise be scored as text."""
    if len(words) > 1 and _is_path(words[0]) and _LIKE_A_FLAG.match(words[1]):
        return words[1]
    if len(words) > 1 and _LIKE_A_FLAG.match(words[0]) and _is_path(words[-1]):
        return words[0]
    return None


def _is_path(name: str) -> bool:
    """A folder or a word that only looks like a path counts too, so that a mistyped name is reported and not scored."""
    name = name.strip("\"'")
    return bool(_LIKE_A_PATH.fullmatch(name)) or os.path.exists(os.path.expanduser(name))


def _count(given: dict[str, str], name: str) -> int | None:
    if (value := given.get(name)) is None:
        return None
    if not (value.isdecimal() and len(value) <= _MOST_DIGITS and int(value)):
        raise BadInput(f"{name}={value} is not a whole number from 1 to {10**_MOST_DIGITS - 1:,}.", "Give one that is.")
    return int(value)
