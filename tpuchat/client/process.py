"""The engine's process. It holds a lock on a file with its pid, so a stale file can never name a stranger."""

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
_IDLE_CPU_SECONDS = 0.05  # What background threads may use between two looks, a second apart.


def spawn(options: msgspec.Struct, module: str = "tpuchat.engine") -> subprocess.Popen[bytes] | None:
    """Start an engine, unless one holds the lock. It inherits the lock, and a session that no hangup reaches."""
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
                    # -P: a file in the working folder must not stand in for a library.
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
    """The engine and all it has started: ranks and compilers."""
    with suppress(psutil.NoSuchProcess):
        if pid := running_pid():
            engine = psutil.Process(pid)
            return [engine, *engine.children(recursive=True)]
    return []


async def stop() -> bool:
    """End the engine and wait until its chips are free. False if none was running."""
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
    """Why the engine went away: in its own words if it left any, else from how it exited."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while (engine.poll() is None if engine else running_pid()) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(paths.exit_reason_file().read_bytes(), type=Problem)
    return exit_problem("The engine", engine.returncode if engine else None)


def exit_problem(who: str, code: int | None) -> Problem:
    where = f"The log is {paths.log_file()}"
    if code == -signal.SIGKILL:
        fix = "The kernel does that when memory runs out: try a smaller model or --context."
        return Problem(f"{who} was killed (SIGKILL).", f"{fix} {where}")
    if code is None:
        return Problem(f"{who} ended without a word.", where)
    how = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # A library that aborts prints its reason in a line that starts with F, for fatal.
    fatal = [line for line in paths.tail(paths.log_file(), 200) if line[:1] == "F" and line[1:5].isdigit()]
    return Problem("\n".join([f"{who} {how}.", *(line[:400] for line in fatal[:1])]), where)


def write_exit_reason(problem: Problem) -> None:
    """The first words stand: later failures are only consequences."""
    temporary = paths.exit_reason_file().with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        temporary.write_bytes(msgspec.json.encode(problem))
        os.link(temporary, paths.exit_reason_file())
    temporary.unlink(missing_ok=True)


class CpuActivity:
    """Whether a process that has gone silent is still computing, as in a long compile."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu_seconds = 0.0
        self._last_active_at = 0.0

    def beats(self) -> bool:
        with suppress(psutil.Error):
            times = psutil.Process(self._pid).cpu_times()
            if (spent := times.user + times.system) > self._cpu_seconds + _IDLE_CPU_SECONDS:
                self._last_active_at = time.monotonic()
            self._cpu_seconds = spent
        return time.monotonic() - self._last_active_at < _GRACE_SECONDS
