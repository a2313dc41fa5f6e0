"""Turns an exception that ends the engine into a short cause and fix for the user."""

import logging

from tpuchat import paths
from tpuchat.errors import Failure, summarize
from tpuchat.protocol.records import Problem

log = logging.getLogger(__name__)
_OUT_OF_MEMORY = ("out of memory", "resource_exhausted", "can't allocate memory", "cannot allocate memory", "hbmoom")
_LOST_RANK = ("connection closed by peer", "connection reset by peer", "broken pipe", "socket closed", "pair closure")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)


def is_lost_peer(error: BaseException) -> bool:
    """Return whether this error only means that another rank died, so that we report that rank instead."""
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _LOST_RANK)


def describe(error: BaseException, who: str) -> Problem:
    """Log the traceback, and return the problem to show. `who` names the process that failed."""
    log.error("%s failed", who, exc_info=error)
    if isinstance(error, Failure):
        return error.problem
    where = f"The traceback is in {paths.log_file()}"
    if is_out_of_memory(error):
        fix = "Try a smaller --context, --dtype bfloat16, more chips with --tp, or a smaller model."
        return Problem(f"{who} ran out of memory: {summarize(error, 200)}", f"{fix} {where}")
    return Problem(f"{who} failed with {type(error).__name__}: {summarize(error)}", where)
