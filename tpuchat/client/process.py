"""Starts, finds and stops the engine's first process, which is its front, or on a worker host its agent.

That process holds a lock for as long as it lives. Nothing is written to the lock's file, so a full disk cannot hide it.
"""

import asyncio
import fcntl
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tpuchat import logs, paths
from tpuchat.client.connection import Unusable, connect
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Shutdown

FRONT_MODULE = "tpuchat.engine"
HOST_AGENT_MODULE = "tpuchat.engine.distributed.host_agent"
POLL_SECONDS = 0.01
EXIT_SECONDS = 30  # The front frees the chips and saves its replies first, and may have to wait for the history's lock.


def python_command(python: str, module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off sys.path, so that a file there cannot shadow a library.
    return [python, "-P", "-u", "-m", module, *arguments]


def spawn(module: str = FRONT_MODULE, *arguments: str) -> subprocess.Popen[bytes] | None:
    """Start an engine, or return None if one already holds the lock.

    The engine inherits the lock. It runs in its own process session, so that it survives when the terminal closes.
    """
    try:
        with paths.lock_file().open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            with logs.open_to_append(paths.log_file()) as log:
                return subprocess.Popen(
                    python_command(sys.executable, module, *arguments),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
    except OSError as error:
        raise Failure(f"Cannot start the engine: {error}.", f"Check that {paths.run_folder()} has room.") from error


def running_pid() -> int | None:
    """Return the pid of the process that holds the engine's lock, or None if there is none."""
    with suppress(FileNotFoundError), paths.lock_file().open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return next((process.pid for process in psutil.process_iter() if _holds_the_lock(process)), None)
    return None


def _holds_the_lock(process: psutil.Process) -> bool:
    try:
        is_an_engine = not {FRONT_MODULE, HOST_AGENT_MODULE}.isdisjoint(process.cmdline())
        return is_an_engine and str(paths.lock_file().resolve()) in (file.path for file in process.open_files())
    except psutil.Error:
        return False


def family() -> list[psutil.Process]:
    """Return the engine's first process, followed by all of its descendants, such as ranks and compilers."""
    with suppress(psutil.NoSuchProcess):
        if pid := running_pid():
            engine = psutil.Process(pid)
            return [engine, *engine.children(recursive=True)]
    return []


async def stop() -> bool:
    """Stop the engine and wait until its chips are free. Return False if none was running."""
    processes = family()
    with suppress(Unusable):
        if processes and (connection := await connect(timeout_s=5)):
            connection.send(Shutdown())
            await wait_until_gone(processes[:1])
            connection.close()
    if left := await kill(processes):
        pids = ", ".join(str(process.pid) for process in left)
        cause = f"These processes of the engine were killed and have not exited: {pids}."
        raise Failure(cause, "They may be stuck in a driver or on a disk. Look at `dmesg`.")
    return bool(processes)


async def kill(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Kill the processes and wait for them to exit. Return those that have not."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()  # psutil checks that the pid has not been reused.
    return await wait_until_gone(processes)


async def wait_until_gone(processes: list[psutil.Process]) -> list[psutil.Process]:
    deadline = time.monotonic() + EXIT_SECONDS
    while (processes := list(filter(_alive, processes))) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    return processes


def _alive(process: psutil.Process) -> bool:
    try:
        # A process turns zombie when its first thread ends, and holds its files until the last one does.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
