"""The client that starts or reuses an engine, sends it requests, and reports its events or why it is gone."""

import asyncio
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

import msgspec

from tpuchat import exits, logs
from tpuchat.client import process
from tpuchat.client.connection import HANDSHAKE_SECONDS, Connection, Unusable, connect
from tpuchat.client.engine_state import EngineState
from tpuchat.client.streaming import ReplyAccumulator
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import Query
from tpuchat.protocol.records import Loaded, Problem, Reply

_Answer = TypeVar("_Answer")
_Response = TypeVar("_Response", m.Answer, m.Snapshot)
ReplacementCheck = Callable[[EngineOptions], Awaitable[None]]
TICK_SECONDS = 1.0
# The front sends readings every second. After this many ticks with none, it is shown as frozen, and then given up on.
SILENT_TICKS, GIVE_UP_TICKS = 10, 120
_LEAVE_SECONDS = 5


class InUse(Failure):
    """Another client is using an engine that has different options."""


class EngineClient:
    """Keeps a connection to the engine in a background task, and keeps `state` up to date from its events.

    Any exception in that task, one from `on_event` too, ends the connection and becomes `state.problem`.
    """

    def __init__(self, on_event: Callable[[m.StateEvent | m.ReplyEvent | None], None]) -> None:
        """`on_event` gets None when the state has changed without an event, as when the connection is lost."""
        self.state = EngineState()
        self.is_attached = False
        self.engine_has_exited = False  # Whether the engine has exited or been ended, and so will save no more replies.
        self.needs_force = False  # Whether there is an engine in the way that only `force` may replace.
        self.leave_response: m.Left | None = None  # What the engine said when this client left.
        self._on_event = on_event
        self._connection: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._task: asyncio.Task[None] | None = None
        self._unsent: dict[str, m.Generate | m.Follow] = {}  # Requests that wait for this client to be attached.
        self._open: dict[str, asyncio.Future[m.Answer | m.Snapshot | m.Refused]] = {}
        self._accumulators: dict[str, ReplyAccumulator] = {}  # The replies that `generate` is waiting for.
        self._silent_ticks = 0
        self._changed = asyncio.Event()

    async def start(
        self, options: EngineOptions, keep_warm_s: float, force: bool = False, check: ReplacementCheck | None = None
    ) -> None:
        """Begin to start or attach to an engine, and return without waiting for it.

        `force` first stops any running engine, even one that another client is using. If an engine is running,
        `check` is called with its options first, and may raise Failure to leave it as it is.
        """
        await self._release()
        self.state, self.needs_force, self.leave_response = self.state.restarted(), False, None
        self.engine_has_exited = force  # It is about to be stopped, so this client must save what it does not.
        self._task = asyncio.create_task(self._run(m.Attach(_new_id(), _launch(options), keep_warm_s), force, check))
        self._notify(None)

    async def load(self, options: EngineOptions, restart: bool = False) -> None:
        """Have the attached engine take on these options. Return once it has, or has begun to restart for them.

        Raise Failure if they are refused, which leaves the engine as it was.
        """
        await self._exchange(m.Load(_new_id(), _launch(options), restart), m.Answer)

    async def wait_until_ready(self) -> EngineState:
        """Wait until the engine is ready or has failed."""
        while not (self.state.problem or (self.is_attached and self.state.loaded)):
            self._changed.clear()
            await self._changed.wait()
        return self.state

    async def wait_until_loaded(self) -> Loaded:
        """Return the model's description once it is ready. Raise Failure if the engine has failed."""
        state = await self.wait_until_ready()
        if state.problem:
            raise Failure.of(state.problem)
        assert state.loaded
        return state.loaded

    async def wait_until_failed(self) -> Problem:
        """Wait until the ranks have ended or the connection is lost, and return why."""
        while not self.state.problem:
            self._changed.clear()
            await self._changed.wait()
        return self.state.problem

    async def close(self, keep: bool) -> None:
        """Disconnect. Unless `keep` is set or the engine has other work, it has exited on return."""
        processes = [] if keep else process.family()
        if self._connection and self._task:
            self._connection.send(m.Leave(keep))
            await asyncio.wait([self._task], timeout=_LEAVE_SECONDS)
        # The front is frozen, or this client has started it and it has not opened its socket yet.
        is_unreachable = self._task and not self._task.done() and (self._connection or self._process)
        await self._release()
        if self.leave_response and self.leave_response.engine == "exiting":
            await process.kill(await process.wait_until_gone(processes))
        elif is_unreachable:
            await process.kill(processes)

    def request(self, command: m.Generate | m.Follow) -> None:
        """Ask for a reply now, or as soon as this client is attached. No request is ever sent twice."""
        if self._connection and self.is_attached:
            self._connection.send(command)
        else:
            self._unsent[command.id] = command

    def is_unsent(self, reply_id: str) -> bool:
        return reply_id in self._unsent

    def withdraw(self, reply_id: str) -> None:
        """Drop a request if it has not been sent."""
        self._unsent.pop(reply_id, None)

    def unfollow(self, reply_id: str) -> None:
        """Stop hearing of a reply, and leave it to go on."""
        self.withdraw(reply_id)
        if self._connection:
            self._connection.send(m.Unfollow(reply_id))

    def cancel(self, reply_id: str) -> None:
        """Ask the engine to end a reply. It confirms that with the reply's last event."""
        if self._connection:
            self._connection.send(m.Cancel(reply_id))

    async def ask(self, query: Query, answer_type: type[_Answer]) -> _Answer:
        """Send a query about the loaded model and wait for the answer. Raise Failure if it is refused."""
        if not self.state.loaded:
            raise Failure("No model is loaded yet.", "Wait for the engine, then try again.")
        answer = await self._exchange(m.Ask(_new_id(), query), m.Answer)
        return msgspec.msgpack.decode(answer.value, type=answer_type)

    async def generate(self, command: m.Generate, on_update: Callable[[Reply], None] | None = None) -> Reply:
        """Request a reply and wait for all of it. Raise Failure if it is refused. Cancelling this ends the reply.

        `on_update` is given the reply so far once the model has begun it, after each token, and when it is whole.
        """
        self._accumulators[command.id] = accumulator = ReplyAccumulator(on_update)
        try:
            response = await self._exchange(command, m.Snapshot)
        except asyncio.CancelledError:
            self.cancel(command.id)
            raise
        finally:
            del self._accumulators[command.id]
        accumulator.apply(response)
        return response.reply

    async def _exchange(self, command: m.Ask | m.Load | m.Generate, response_type: type[_Response]) -> _Response:
        if not self._connection:
            raise Failure("The engine is not running.")
        self._open[command.id] = asyncio.get_running_loop().create_future()
        self._connection.send(command)
        try:
            response = await self._open[command.id]
        finally:
            del self._open[command.id]
        if isinstance(response, m.Refused):
            raise Failure.of(response.problem)
        assert isinstance(response, response_type)
        return response

    async def _run(self, attach: m.Attach, force: bool, check: ReplacementCheck | None) -> None:
        """Attach, and handle events until the engine is gone. Then record why in `state.problem`."""
        try:
            if force:
                await process.stop()
            deadline = time.monotonic() + process.EXIT_SECONDS + HANDSHAKE_SECONDS
            # An engine that is exiting just as we attach closes the connection with no answer, so start another.
            while not (self.is_attached or self.state.problem or self.leave_response):
                with closing(connection := await self._connect(deadline)):
                    if check and connection.status.running and connection.status.options:
                        await check(connection.status.options)
                    await self._listen(connection, attach)
            self._disconnect()
            self.engine_has_exited = not self.leave_response and await _exits_soon(connection.pid)
            if not (self.leave_response or self.state.problem):
                self.state.apply(m.Failed(exits.explain("The engine", await self._exit_status())))
        except Exception as error:
            self.state.apply(m.Failed(logs.client_problem(error)))
            self.needs_force = isinstance(error, InUse | Unusable)
        self._disconnect()
        try:
            self._notify(None)
        except Exception as error:  # The front end cannot even be told, so the log is all that is left.
            logs.client_problem(error)

    async def _connect(self, deadline: float) -> Connection:
        """Connect to the engine's front, starting one if there is none."""
        self._process = None
        while time.monotonic() < deadline:
            if connection := await connect():
                return connection
            if self._process is None:
                self._process = process.spawn()
            elif (status := self._process.poll()) is not None:
                raise Failure.of(exits.explain("The engine", status))
            await asyncio.sleep(process.POLL_SECONDS)
        raise Unusable("An engine is running, but has not opened its socket.")

    async def _listen(self, connection: Connection, attach: m.Attach) -> None:
        """Handle events until the connection ends, or the engine answers our Leave."""
        self._connection = connection
        connection.send(attach)
        reading = asyncio.create_task(self._read_events(connection, attach))
        try:
            # Ticks are counted, not seconds, so that a pause of this process is not taken for the engine's silence.
            while not (await asyncio.wait([reading], timeout=TICK_SECONDS))[0]:
                self._note_silence()
            reading.result()
        finally:
            reading.cancel()

    async def _read_events(self, connection: Connection, attach: m.Attach) -> None:
        while event := await connection.receive():
            self._silent_ticks = 0
            if isinstance(event, m.Left):
                self.leave_response = event
                return
            if isinstance(event, m.Answer | m.Refused) and event.id == attach.id:
                self._on_attach_response(event)
            elif isinstance(event, m.Snapshot | m.Token) and event.id in self._accumulators and _is_partial(event):
                self._accumulators[event.id].apply(event)
            elif isinstance(event, m.Answer | m.Snapshot | m.Refused) and (waiting := self._open.get(event.id)):
                if not waiting.done():
                    waiting.set_result(event)
            elif isinstance(event, m.ReplyEvent):
                self._on_event(event)
            elif isinstance(event, m.StateEvent):
                self.state.apply(event)
                self._notify(event)

    def _on_attach_response(self, response: m.Answer | m.Refused) -> None:
        if isinstance(response, m.Refused):
            problem = response.problem
            raise InUse(problem.cause, problem.fix) if response.in_use else Failure.of(problem)
        self.is_attached, self.engine_has_exited = True, False
        for reply_id in list(self._unsent):
            self.request(self._unsent.pop(reply_id))
        self._notify(None)

    def _note_silence(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks > GIVE_UP_TICKS:
            raise Unusable(f"The engine has been silent for {GIVE_UP_TICKS} s.")
        if self._silent_ticks > SILENT_TICKS:
            self.state.silent_s = self._silent_ticks
            self._notify(None)

    async def _exit_status(self) -> int | None:
        """The exit status of a front that has closed its socket, which is known only if this client started it."""
        if self._process is None:
            return None
        deadline = time.monotonic() + _LEAVE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(process.POLL_SECONDS)
        return self._process.returncode

    def _notify(self, event: m.StateEvent | None) -> None:
        self._changed.set()
        self._on_event(event)

    async def _release(self) -> None:
        """Stop the background task and disconnect, leaving the engine as it is."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._disconnect()

    def _disconnect(self) -> None:
        self._connection, self.is_attached, self._silent_ticks = None, False, 0
        for waiting in self._open.values():
            if not waiting.done():
                waiting.set_exception(Failure("The engine disconnected before it answered."))


def _is_partial(event: m.Snapshot | m.Token) -> bool:
    return isinstance(event, m.Token) or not event.reply.finish_reason


async def _exits_soon(front_pid: int) -> bool:
    """Whether a front that has closed a connection is exiting. If not, it is still saving the replies."""
    deadline = time.monotonic() + _LEAVE_SECONDS
    while (is_running := process.running_pid() == front_pid) and time.monotonic() < deadline:
        await asyncio.sleep(process.POLL_SECONDS)
    return not is_running


def _launch(options: EngineOptions) -> m.Launch:
    return m.Launch(options, sys.executable, dict(os.environb))


def _new_id() -> str:
    return secrets.token_hex(8)
