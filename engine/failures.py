"""Turns an exception in the engine into a short cause and fix for the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tpuchat import paths
from tpuchat.errors import Failure, summarize, unexpected
from tpuchat.protocol.records import Problem

log = logging.getLogger(__name__)
LOST_PEER_STATUS = 4  # The exit status of a rank that ends only because another one has.
_OUT_OF_MEMORY = ("out of memory", "resource_exhausted", "can't allocate memory", "cannot allocate memory", "hbmoom")
_WRONG_DTYPE = ("expected scalar type", "the same dtype", "bias type")
_LOST_RANK = ("connection closed", "connection reset", "broken pipe", "socket closed", "pair closure", "failed to recv")


class ModelUnusable(Exception):
    """Wraps an error that left the model unusable, so the ranks must exit."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)


def is_lost_peer(error: BaseException) -> bool:
    """Return whether this error only means that another rank died, so that we report that rank instead."""
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _LOST_RANK)


def _mixes_16_and_32_bits(error: BaseException) -> bool:
    text = str(error).lower()
    names_16_bits = "bfloat16" in text or "half" in text
    return "mixed dtype" in text or (names_16_bits and any(phrase in text for phrase in _WRONG_DTYPE))


def describe(error: BaseException, who: str) -> Problem:
    """Log the traceback, and return the problem to show. `who` names what failed."""
    if isinstance(error, ModelUnusable) and error.__cause__:
        error = error.__cause__
    log.error("%s failed", who, exc_info=error)
    if isinstance(error, Failure):
        return error.problem
    problem = unexpected(error, who, paths.log_file())
    if is_out_of_memory(error):
        fix = "Try a smaller --context, --dtype bfloat16, more chips with --tp, or a smaller model."
        return Problem(f"{who} ran out of memory: {summarize(error, 200)}", f"{fix} {problem.fix}")
    if _mixes_16_and_32_bits(error):
        return Problem(problem.cause, f"Some models' code runs only in float32, so try --dtype float32. {problem.fix}")
    return problem


@contextmanager
def fatal_on_error() -> Iterator[None]:
    """Make any exception end the ranks, for work that cannot be left half done."""
    try:
        yield
    except Exception as error:
        raise ModelUnusable from error


@contextmanager
def failing_alone(what: str) -> Iterator[None]:
    """Turn any exception into a Failure, which refuses one request and leaves the model loaded."""
    try:
        yield
    except (Failure, ModelUnusable):
        raise
    except Exception as error:
        raise Failure.of(describe(error, what)) from error
