"""Errors for users to read. Each gives a cause and a fix, and is shown without a traceback."""

import difflib
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from tpuchat.protocol.records import Problem

JSON_ERRORS_VARIABLE = "TPUCHAT_JSON_ERRORS"  # The app sets this for the commands that it runs.
# The app puts a link to the Activations screen under any message that has this sentence.
SEE_ACTIVATIONS = "The Activations screen, or `tpuchat activations`, finds the first module that gives a NaN."
_CLOSE_ENOUGH = 0.7  # As difflib measures it. Two swapped letters in a word of four give 0.75.
_SHORTEST_PART = 4
_MOST_LISTED = 24


class Failure(Exception):
    """An expected error, whose message says what went wrong and what to do about it."""

    def __init__(self, cause: str, fix: str = "", about: str = "") -> None:
        self.problem = Problem(cause, fix, bad_input=isinstance(self, BadInput), about=about)
        super().__init__(str(self.problem))

    @staticmethod
    def of(problem: Problem) -> "Failure":
        """Return the exception for a problem that another process reported."""
        return (BadInput if problem.bad_input else Failure)(problem.cause, problem.fix, problem.about)


class BadInput(Failure):
    """An error that the user can fix by asking for something else. Commands exit with status 2."""


def prompt_too_long(context: int, size: str) -> BadInput:
    """`size` is a clause such as "this prompt has 5,000"."""
    fix = "Shorten it, or raise the context with --context N or /set context N."
    return BadInput(f"The context holds {context:,} tokens, and {size}.", fix, about="context")


def unexpected(error: BaseException, who: str, log: Path) -> Problem:
    """Describe an exception that is no Failure, and whose traceback is in `log`."""
    return Problem(f"{who} failed with {type(error).__name__}: {summarize(error)}", f"The traceback is in {log}")


def nearest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that suggests a choice, if `word` looks like a misspelling of it or is a part of it.

    If no choice is that close, return `otherwise`. Without that, list the choices, or return "" if there are none.
    """
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    word = word.lower()
    matches = difflib.get_close_matches(word, by_lower_case, n=1, cutoff=_CLOSE_ENOUGH)
    if not matches and len(word) >= _SHORTEST_PART:
        matches = sorted((choice for choice in by_lower_case if word in choice), key=len)
    if matches:
        return f"The nearest valid one is {by_lower_case[matches[0]]}."
    if otherwise or not by_lower_case:
        return otherwise
    names = list(by_lower_case.values())
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"Choose from {', '.join(names[:_MOST_LISTED])}{more}."


def summarize(error: BaseException, limit: int = 400) -> str:
    """Return an exception's message as one line of at most `limit` characters."""
    line = " ".join(str(error).split()) or type(error).__name__
    return line if len(line) <= limit else line[: limit - 1] + "…"


def pip(*arguments: str) -> str:
    """Return a shell command that runs pip in the current Python environment."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def install_hint(extra: str) -> str:
    return f"Install it with: {install_command(extra)}"


def install_command(extra: str) -> str:
    """Return a command that installs an extra's packages by name, which works however tpuchat was installed."""
    from importlib.metadata import requires

    requirements = [
        requirement.partition(";")[0]
        for requirement in requires("tpuchat") or []
        if requirement.endswith(f'extra == "{extra}"')
    ]
    return pip("install", *requirements)
