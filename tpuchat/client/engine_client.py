"""The client that starts or reuses an engine, sends it requests, and reports its events or why it died."""

import asyncio
import secrets
import subprocess
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from tpuchat import paths
from tpuchat.client import process
from tpuchat.client.connection import HANDSHAKE_SECONDS, Connection, Unusable, connect
from tpuchat.client.engine_state import EngineState
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import Query

_Answer = TypeVar("_Answer")
_SILENT_SECONDS = 10


class InUse(Failure):
    """Another client is using an engine that has different options."""


class EngineClient:
    """Keeps a connection to the engine in a background task, and keeps `state` up to date from its events."""

    def __init__(self, on_event: Callable[[m.StateEvent | m.ReplyEvent | None], None]) -> None:
        """`on_event` gets None when the state has changed without an event, as when the engine dies."""
        self.state = EngineState()
        self.blocked = False  # Whether the last start found an engine that only `force` may replace.
        self._on_event = on_event
        self._connection: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._task: asyncio.Task[None] | None = None
        # Unfinished requests, which are sent again after a reconnect or a restart.
        self._requests: dict[str, m.Generate | m.Follow] = {}
        self._open_queries: dict[str, asyncio.Future[m.Answer | m.Refused]] = {}
        self._last_event_at = 0.0
        self._ready_or_failed = asyncio.Event()

    async def start(self, options: EngineOptions, keep_warm_s: float, force: bool = False) -> None:
        """Begin to start or attach to an engine, and return without waiting for it.

        `force` first stops any running engine, even one that another client is using.
        """
        await self._release()
        self.state, self.blocked, self._process = EngineState(), False, None
        self._ready_or_failed.clear()
        self._task = asyncio.create_task(self._run(options, keep_warm_s, force))
        self._on_event(None)

    async def wait_until_ready(self) -> EngineState:
        """Wait until the engine is ready or has failed."""
        await self._ready_or_failed.wait()
        return self.state

    async def close(self, keep: bool) -> None:
        """Disconnect. Unless `keep` is set or other clients are attached, the engine has exited on return."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        processes = process.family()
        if self._connection:
            self._connection.send(m.Leave(keep))
            closed = await self._connection.closes_within(3)
            # Kill an engine that does not respond or is already exiting. One that stays for other clients is neither.
            if not keep and (not closed or paths.exit_reason_file().exists()):
                await process.kill(processes)
        elif self._process and self._process.poll() is None and not keep:
            await process.kill(processes)
        await self._release()

    def request(self, command: m.Generate | m.Follow) -> None:
        """Send a request for a reply now, or as soon as there is a connection."""
        self._requests[command.id] = command
        if self._connection:
            self._connection.send(command)

    def cancel(self, reply_id: str) -> bool:
        """Cancel a reply. Return False if no loaded engine will confirm that, so the caller must end it."""
        if self._connection and reply_id in self._requests:
            self._connection.send(m.Cancel(reply_id))
            if self.state.loaded:
                return True
        self.forget(reply_id)
        return False

    def forget(self, reply_id: str) -> None:
        """Ignore further events for this reply, and do not send its request again."""
        self._requests.pop(reply_id, None)

    async def ask(self, query: Query, answer_type: type[_Answer]) -> _Answer:
        """Send a query about the loaded model and wait for the answer. Raise Failure if it is refused."""
        if not (self._connection and self.state.loaded):
            raise Failure("No model is loaded yet.", "Wait for the engine, then try again.")
        query_id = secrets.token_hex(8)
        self._open_queries[query_id] = asyncio.get_running_loop().create_future()
        self._connection.send(m.Ask(query_id, query))
        try:
            answer = await self._open_queries[query_id]
        finally:
            del self._open_queries[query_id]
        if isinstance(answer, m.Refused):
            raise Failure.of(answer.problem)
        return msgspec.msgpack.decode(answer.value, type=answer_type)

    async def _run(self, options: EngineOptions, keep_warm_s: float, force: bool) -> None:
        """Connect, and handle events until the engine is gone. Then record why in `state.problem`."""
        try:
            if force:
                await process.stop()
            connection: Connection | None = await self._open(options)
            while connection and await self._listen(connection, keep_warm_s):
                connection = await connect()
            self.state.problem = await process.read_exit_reason(self._process)
        except Failure as failure:
            self.state.problem, self.blocked = failure.problem, isinstance(failure, InUse | Unusable)
        self.state.loaded = self.state.compiling = None
        self._disconnect()
        self._ready_or_failed.set()
        self._on_event(None)

    async def _open(self, options: EngineOptions) -> Connection:
        """Connect to an engine with these options. Start one if needed, replacing an idle one that has others."""
        deadline = time.monotonic() + 3 * HANDSHAKE_SECONDS
        while time.monotonic() < deadline:
            if connection := await connect():
                running = connection.status
                if self._process or running.options == options:
                    return connection
                connection.close()
                if running.busy or running.clients:
                    cause = f"The engine is in use by another client, with {running.options.model} and other options."
                    raise InUse(cause, "Give the same options to share it, or end it with `tpuchat engine stop`.")
                self._on_event(m.Notice(f"Replacing the idle engine that holds {running.options.model}."))
                await process.stop()
            elif self._process is None:
                self._process = process.spawn(options)
            elif self._process.poll() is not None:
                raise Failure.of(await process.read_exit_reason(self._process))
            await asyncio.sleep(process.POLL_SECONDS)
        raise Unusable("An engine is running, but has not opened its socket.")

    async def _listen(self, connection: Connection, keep_warm_s: float) -> bool:
        """Handle events until the connection ends. Return True if the engine asked us to connect again."""
        self._connection, self._last_event_at = connection, time.monotonic()
        for command in (m.Attach(keep_warm_s), *self._requests.values()):
            connection.send(command)
        watchdog = asyncio.create_task(self._watch_for_silence(connection.status.pids[0]))
        try:
            while (event := await connection.receive()) and not isinstance(event, m.Moved):
                self._last_event_at = time.monotonic()
                self._dispatch(event)
        finally:
            watchdog.cancel()
        self._disconnect()
        return event is not None

    def _dispatch(self, event: m.Event) -> None:
        if isinstance(event, m.Answer | m.Refused) and (waiting := self._open_queries.get(event.id)):
            if not waiting.done():
                waiting.set_result(event)
        elif isinstance(event, m.ReplyEvent):
            if event.id in self._requests:
                self._on_event(event)
        elif isinstance(event, m.StateEvent):
            self.state.apply(event)
            self._on_event(event)
            if isinstance(event, m.Ready):
                self._ready_or_failed.set()

    async def _watch_for_silence(self, pid: int) -> None:
        """Report the engine as frozen when it neither sends events nor uses the CPU."""
        cpu_activity = process.CpuActivity(pid)
        while True:
            await asyncio.sleep(1)
            if not cpu_activity.is_active() and (silence := time.monotonic() - self._last_event_at) > _SILENT_SECONDS:
                self.state.silent_s = silence
                self._on_event(None)

    async def _release(self) -> None:
        """Stop the background task and disconnect, leaving the engine as it is."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._disconnect()
        if self._process:
            self._process.poll()  # Reap the process if it has exited.

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        for waiting in self._open_queries.values():
            if not waiting.done():
                waiting.set_exception(Failure("The engine disconnected before it answered."))
