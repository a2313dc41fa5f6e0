"""One launch of the ranks, as the front sees it: their processes, their log and the socket to rank 0."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import msgspec
import psutil

from tpuchat import exits, logs, paths, tcmalloc
from tpuchat.client import process
from tpuchat.engine import hash_seed, lifetime
from tpuchat.engine.failures import describe
from tpuchat.protocol import messages as m
from tpuchat.protocol import wire
from tpuchat.protocol.records import Problem

_LAST_OUTPUT_BYTES = 64 * 1024
_EXIT_SECONDS = 10


class Ranks:
    """The launcher process and its descendants. It runs the model itself for one rank, and torchrun for several."""

    def __init__(self, launch: m.Launch, on_event: Callable[[m.RankEvent], None]) -> None:
        self._launch, self._on_event = launch, on_event
        self._launcher: subprocess.Popen[bytes] | None = None
        self._rank_zero: asyncio.WriteTransport | None = None
        self._pids: list[int] = []
        self._seen: set[psutil.Process] = set()  # Once the launcher is dead, its descendants can no longer be found.
        self._output = _Output()
        self._reported: Problem | None = None
        self._why_ended: asyncio.Future[Problem] = asyncio.get_running_loop().create_future()

    @property
    def is_ready(self) -> bool:
        return self._rank_zero is not None and not self._rank_zero.is_closing() and not self._why_ended.done()

    @property
    def pids(self) -> list[int]:
        """The ranks' pids, in rank order. Before they are ready: the local ranks started so far, or the launcher."""
        if self._pids or self._launcher is None:
            return self._pids
        by_rank = {}
        for child in self._find_descendants():
            with suppress(psutil.Error):
                if child.ppid() == self._launcher.pid and child.cmdline()[-1:] == [lifetime.ENTRY_MODULE]:
                    by_rank[int(child.environ()["RANK"])] = child.pid
        return [pid for _, pid in sorted(by_rank.items())] or [self._launcher.pid]

    def send(self, command: m.Generate | m.Cancel | m.Ask) -> None:
        if self._rank_zero and self.is_ready:
            self._rank_zero.write(wire.frame(command))

    def stop(self, why: Problem) -> None:
        """Make `run` end the ranks and return `why`."""
        if not self._why_ended.done():
            self._why_ended.set_result(why)

    async def run(self) -> Problem:
        """Start the ranks, and return why they ended once all of their processes are gone and the chips are free."""
        loop = asyncio.get_running_loop()
        try:
            with paths.socket_address(paths.RANKS_SOCKET) as address:
                server = await loop.create_unix_server(lambda: _Connection(self._handle), address)
            self._launcher = launcher = self._spawn()
        except OSError as error:
            return Problem(f"Cannot start the engine's ranks: {error}.", f"Check that {paths.run_folder()} has room.")
        exited = loop.run_in_executor(None, launcher.wait)
        try:
            await loop.connect_read_pipe(lambda: self._output, launcher.stdout)
            endings: list[asyncio.Future[Any]] = [exited, self._why_ended]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            server.close()
            await self._kill(launcher)
        status = await exited
        problem = exits.read_reason() or self._reported or exits.explain("The engine", status)
        self.stop(exits.with_fatal_line(problem, self._output.last_lines))
        return self._why_ended.result()

    def _spawn(self) -> subprocess.Popen[bytes]:
        exits.forget_reason()
        options = msgspec.json.encode(self._launch.options).decode()
        variables = {lifetime.PARENT_VARIABLE: str(os.getpid()), hash_seed.VARIABLE: hash_seed.VALUE}
        environment = tcmalloc.preloaded(self._launch.environment)
        return subprocess.Popen(
            process.python_command(self._launch.python, lifetime.ENTRY_MODULE, options),
            env=environment | {name.encode(): value.encode() for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    async def _kill(self, launcher: subprocess.Popen[bytes]) -> None:
        self._find_descendants()
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)  # This reaches a compiler whose parent has already died.
        await process.kill(list(self._seen))
        # Every descendant inherited the pipe, so it stays open until even those that we never saw have begun to exit.
        await asyncio.wait([self._output.closed], timeout=_EXIT_SECONDS)

    def _find_descendants(self) -> list[psutil.Process]:
        """Return the launcher's descendants, and remember them for `_kill`."""
        found = []
        with suppress(psutil.NoSuchProcess):
            if self._launcher and self._launcher.returncode is None:
                found = psutil.Process(self._launcher.pid).children(recursive=True)
        self._seen.update(found)
        return found

    def _handle(self, event: m.RankEvent | Exception, transport: asyncio.WriteTransport) -> None:
        if isinstance(event, Exception):
            self.stop(describe(event, "Reading a message from the ranks"))
        elif isinstance(event, m.Failed):
            self._reported = self._reported or event.problem
        elif not self._why_ended.done():
            if isinstance(event, m.Ready):
                self._rank_zero, self._pids = transport, event.pids
                self._find_descendants()
            self._on_event(event)


class _Connection(asyncio.Protocol):
    """The socket from the launcher or rank 0. It is a Protocol because asyncio's streams add delay to each token."""

    def __init__(self, handle: Callable[[m.RankEvent | Exception, asyncio.WriteTransport], None]) -> None:
        self._handle, self._parser = handle, wire.Parser(wire.RANK_EVENTS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for event in self._parser.feed(data):
                self._handle(event, self._transport)
        except Exception as error:  # asyncio would only log it and close the socket, and every request would hang.
            self._handle(error, self._transport)


class _Output(asyncio.Protocol):
    """Copies what the ranks print to the log. They write to a pipe, so a full disk cannot make them fail."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._path, self._last = paths.log_file(), b""

    @property
    def last_lines(self) -> list[str]:
        return self._last.decode(errors="replace").splitlines()

    def data_received(self, data: bytes) -> None:
        self._last = (self._last + data)[-_LAST_OUTPUT_BYTES:]
        logs.append(self._path, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
