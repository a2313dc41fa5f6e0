"""Starts, finds and stops the engine's process.

The engine holds a lock on the file that contains its pid. The pid is trusted only while the lock is held, so a stale
file can never point at an unrelated process.
"""

import asyncio
import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import msgspec
import psutil

from tpuchat import paths
from tpuchat.client.connection import Unusable, connect
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Shutdown
from tpuchat.protocol.records import Problem

POLL_SECONDS = 0.02
_GRACE_SECONDS = 4
_IDLE_CPU_SECONDS = 0.05  # The CPU time that an idle process may use between two checks, one second apart.


def spawn(options: msgspec.Struct, module: str = "tpuchat.engine") -> subprocess.Popen[bytes] | None:
    """Start an engine, or return None if one already holds the lock.

    The engine inherits the lock. It runs in its own process session, so that it survives when the terminal closes.
    """
    try:
        with paths.lock_file().open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            lock.truncate(0)
            paths.exit_reason_file().unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                paths.log_file().replace(paths.log_file().with_suffix(".previous.log"))
            with paths.log_file().open("ab") as log:
                engine = subprocess.Popen(
                    # -P keeps the working folder off sys.path, so that a file there cannot shadow a library.
                    [sys.executable, "-P", "-u", "-m", module, msgspec.json.encode(options).decode()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            lock.write(str(engine.pid))
            return engine
    except OSError as error:
        raise Failure(f"Cannot start the engine: {error}.", f"Check that {paths.run_folder()} has room.") from error


def running_pid() -> int | None:
    """Return the pid of the running engine, or None if there is none."""
    try:
        with paths.lock_file().open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read())
    except (FileNotFoundError, ValueError):
        pass
    return None


def family() -> list[psutil.Process]:
    """Return the engine's process, followed by all of its descendants, such as ranks and compilers."""
    with suppress(psutil.NoSuchProcess):
        if pid := running_pid():
            engine = psutil.Process(pid)
            return [engine, *engine.children(recursive=True)]
    return []


async def stop() -> bool:
    """Stop the engine and wait until its chips are free. Return False if none was running."""
    processes = family()
    with suppress(Unusable):
        if processes and (connection := await connect(timeout_s=2)):
            connection.send(Shutdown())
            await wait_until_gone(processes[:1])
            connection.close()
    await kill(processes)
    return bool(processes)


async def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()  # psutil checks that the pid has not been reused.
    await wait_until_gone(processes)


async def wait_until_gone(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)


def _alive(process: psutil.Process) -> bool:
    try:
        # A process turns zombie when its first thread ends, and holds its files until the last one does.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


async def read_exit_reason(engine: subprocess.Popen[bytes] | None) -> Problem:
    """Wait for the engine to exit, and return the reason that it wrote, or else one based on its exit status."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while (engine.poll() is None if engine else running_pid()) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(paths.exit_reason_file().read_bytes(), type=Problem)
    return exit_problem("The engine", engine.returncode if engine else None)


def exit_problem(who: str, code: int | None) -> Problem:
    """Explain an exit status to the user. `who` names the process, and `code` is None if it is unknown."""
    where = f"The log is {paths.log_file()}"
    if code == -signal.SIGKILL:
        fix = "The kernel does that when memory runs out: try a smaller model or --context."
        return Problem(f"{who} was killed (SIGKILL).", f"{fix} {where}")
    if code is None:
        return Problem(f"{who} exited without giving a reason.", where)
    how = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # A library that aborts logs its reason in glog's format, in a line such as "F0412 ...".
    fatal = [line for line in paths.tail(paths.log_file(), 200) if line[:1] == "F" and line[1:5].isdigit()]
    return Problem("\n".join([f"{who} {how}.", *(line[:400] for line in fatal[:1])]), where)


def write_exit_reason(problem: Problem) -> None:
    """Record why the engine is exiting. Only the first reason is kept, since later failures follow from it."""
    temporary = paths.exit_reason_file().with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        temporary.write_bytes(msgspec.json.encode(problem))
        os.link(temporary, paths.exit_reason_file())  # This is atomic, and fails if the file exists.
    temporary.unlink(missing_ok=True)


class CpuActivity:
    """Tells a process that is busy, as in a long compile, from one that is frozen, by watching its CPU time."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu_seconds = 0.0
        self._last_active_at = 0.0

    def is_active(self) -> bool:
        """Return whether the process has used the CPU in the last few seconds. Call this about once a second."""
        with suppress(psutil.Error):
            times = psutil.Process(self._pid).cpu_times()
            if (spent := times.user + times.system) > self._cpu_seconds + _IDLE_CPU_SECONDS:
                self._last_active_at = time.monotonic()
            self._cpu_seconds = spent
        return time.monotonic() - self._last_active_at < _GRACE_SECONDS
