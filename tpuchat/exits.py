"""Why one of our processes ended: the reason that it wrote down, or else what its exit status says."""

import os
import signal
from contextlib import suppress

import msgspec

from tpuchat import paths
from tpuchat.protocol.records import Problem


def write_reason(problem: Problem) -> None:
    """Record why this process is exiting. Only the first reason is kept, since later failures follow from it."""
    temporary = paths.exit_reason_file().with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        temporary.write_bytes(msgspec.json.encode(problem))
        os.link(temporary, paths.exit_reason_file())  # This is atomic, and fails if the file exists.
    temporary.unlink(missing_ok=True)


def read_reason() -> Problem | None:
    try:
        return msgspec.json.decode(paths.exit_reason_file().read_bytes(), type=Problem)
    except (OSError, msgspec.DecodeError):
        return None


def forget_reason() -> None:
    paths.exit_reason_file().unlink(missing_ok=True)


def explain(who: str, status: int | None) -> Problem:
    """Explain an exit status, which is None if it is unknown. `who` names the process."""
    where = f"The log is {paths.log_file()}"
    if status == -signal.SIGKILL:
        fix = "If nobody killed it, the host ran out of memory: try a smaller model or --context."
        return Problem(f"{who} was killed (SIGKILL).", f"{fix} {where}")
    if status is None:
        return Problem(f"{who} exited without giving a reason.", where)
    how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return Problem(f"{who} {how}.", where)


def with_fatal_line(problem: Problem, output: list[str]) -> Problem:
    """Add the reason that a library such as libtpu gives when it aborts, in a line such as "F0412 ..."."""
    fatal = [line[:400] for line in output if line[:1] == "F" and line[1:5].isdigit()]
    return msgspec.structs.replace(problem, cause="\n".join([problem.cause, *fatal[:1]]))
