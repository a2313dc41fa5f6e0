"""Errors that users read: a cause and a fix, never a traceback."""

import difflib
import shlex
import sys
from collections.abc import Iterable

from tpuchat.protocol.records import Problem


class Failure(Exception):
    """Something went wrong, and the message says what and what to do about it."""

    def __init__(self, cause: str, fix: str = "") -> None:
        self.problem = Problem(cause, fix, bad_input=isinstance(self, BadInput))
        super().__init__(str(self.problem))

    @staticmethod
    def of(problem: Problem) -> "Failure":
        return (BadInput if problem.bad_input else Failure)(problem.cause, problem.fix)


class BadInput(Failure):
    """The user can cure it by asking for something else. Commands exit with 2."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice most like `word`."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"The nearest valid one is {matches[0]}." if matches else ""


def summarize(error: BaseException, limit: int = 400) -> str:
    """A library's error as one line."""
    line = " ".join(str(error).split()) or type(error).__name__
    return line if len(line) <= limit else line[: limit - 1] + "…"


def pip(*arguments: str) -> str:
    """A command for the pip of this very Python."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def install_hint(extra: str) -> str:
    return f"Install it with: {install_command(extra)}"


def install_command(extra: str) -> str:
    """By the packages' own names, which works however tpuchat itself was installed."""
    from importlib.metadata import requires

    requirements = [
        requirement.partition(";")[0]
        for requirement in requires("tpuchat") or []
        if requirement.endswith(f'extra == "{extra}"')
    ]
    return pip("install", *requirements)
