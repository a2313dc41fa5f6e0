"""The engine's socket server. It tracks the clients, queues their requests, and exits when the engine is idle."""

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import msgspec

from tpuchat import paths
from tpuchat.client.process import write_exit_reason
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.protocol import messages as m
from tpuchat.protocol import queries, wire
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem, RankReading

log = logging.getLogger(__name__)
TICK_SECONDS = 1.0
_FIRST_CLIENT_SECONDS = 120
_REPLIES_KEPT = 8


class Question(NamedTuple):
    """A query, together with the client that is waiting for its answer."""

    ask: m.Ask
    client: ClientConnection

    def answer(self, value: object) -> None:
        self.client.send(m.Answer(self.ask.id, msgspec.Raw(msgspec.msgpack.encode(value))))

    def refuse(self, problem: Problem) -> None:
        self.client.send(m.Refused(self.ask.id, problem))


class Server:
    """Accepts clients on background threads, and queues their requests in `jobs` and `quick_questions`."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.device: str | None = None
        self.pids = [os.getpid()]
        self.read_ranks: Callable[[], list[RankReading]] = list
        self.jobs: queue.SimpleQueue[ReplyStream | Question] = queue.SimpleQueue()
        # Queries that can be answered during a reply.
        self.quick_questions: queue.SimpleQueue[Question] = queue.SimpleQueue()
        self._attached: set[ClientConnection] = set()
        self._replies: dict[str, ReplyStream] = {}
        self._state: dict[object, m.StateEvent] = {}  # The events to replay, in order, to a client that attaches later.
        self._lock = threading.RLock()
        self._keep_warm_s: float = _FIRST_CLIENT_SECONDS
        self._last_used_at = time.monotonic()
        self._listener = socket.socket(socket.AF_UNIX)
        self._inode = 0

    def listen(self) -> None:
        """Start accepting clients.

        The socket is bound under a temporary name and then renamed, which atomically replaces the socket of a dead
        engine or of this engine's launcher.
        """
        temporary = paths.run_folder() / f"{os.getpid()}.sock"
        temporary.unlink(missing_ok=True)
        with paths.socket_address(temporary.name) as address:
            self._listener.bind(address)
        self._listener.listen()
        temporary.chmod(0o600)
        self._inode = temporary.stat().st_ino
        temporary.replace(paths.socket_file())
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=self._tick, daemon=True).start()

    def emit(self, event: m.StateEvent) -> None:
        """Send an event to every attached client, and keep it for clients that attach later."""
        with self._lock:
            if isinstance(event, m.Compiled) and event.compile.rank == 0:
                self._state.pop(m.Compiling, None)
            # Keep every notice and finished compile, but only the latest event of each other type.
            key = object() if isinstance(event, m.Notice | m.Compiled) else type(event)
            self._state.pop(key, None)
            self._state[key] = event
            for client in self._attached:
                client.send(event)

    def exit(self, why: Problem, status: int = 0) -> NoReturn:
        """Save unfinished replies and exit the process immediately. Safe to call from any thread.

        A normal shutdown is not an option, because a rank that unwinds would hang in the process group's exit barrier.
        """
        log.info("Ending: %s", why)
        write_exit_reason(why)
        with self._lock:
            for stream in self._replies.values():
                if not stream.ended:
                    stream.save()
            for client in self._attached:
                client.close()
            os._exit(status)

    @property
    def _busy(self) -> bool:
        with self._lock:
            return any(not stream.ended for stream in self._replies.values())

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=[ClientConnection(self._listener.accept()[0])], daemon=True
                ).start()

    def _serve(self, client: ClientConnection) -> None:
        """Do the handshake with one client, and handle its commands until it disconnects."""
        commands = client.commands()
        try:
            hello = next(commands, None)
            client.send(m.Hello(wire.VERSION, os.getpid()))
            if isinstance(hello, m.Hello) and hello.version == wire.VERSION:
                ready = m.Ready in self._state
                client.send(m.Status(self.options, ready, self._busy, len(self._attached), self.device, self.pids))
                for command in commands:
                    with self._lock:
                        self._handle(command, client)
        finally:
            self._detach(client)
            client.close()

    def _handle(self, command: m.Command, client: ClientConnection) -> None:
        match command:
            case m.Attach():
                client.keep_warm_s = command.keep_warm_s
                self._attached.add(client)
                for event in self._state.values():
                    client.send(event)
                if self._has_moved():
                    client.send(m.Moved())
            case m.Leave(keep=False) if self._attached <= {client}:  # No other client is attached.
                self.exit(Problem("The engine's last client left."))
            case m.Leave():
                self._detach(client)
                client.close()
            case m.Shutdown():
                self.exit(Problem("The engine was stopped by another command."))
            case m.Generate():
                for old in [id for id, stream in self._replies.items() if stream.ended][:-_REPLIES_KEPT]:
                    del self._replies[old]
                stream = self._replies[command.id] = ReplyStream(command)
                stream.follow(client.send)
                self.jobs.put(stream)
            case m.Follow() if command.id in self._replies:
                self._replies[command.id].follow(client.send)
            case m.Follow():
                client.send(m.Refused(command.id, Problem("The engine that was writing this reply has ended.")))
            case m.Cancel() if command.id in self._replies:
                self._replies[command.id].cancel()
            case m.Ask():
                waits = isinstance(command.query, queries.WAIT_THEIR_TURN)
                (self.jobs if waits else self.quick_questions).put(Question(command, client))

    def _detach(self, client: ClientConnection) -> None:
        with self._lock:
            for stream in self._replies.values():
                stream.unfollow(client.send)
            if client in self._attached:
                self._attached.remove(client)
                self._keep_warm_s, self._last_used_at = client.keep_warm_s, time.monotonic()

    def _has_moved(self) -> bool:
        """Return whether another process has taken over the socket's path. Exit if the path was removed."""
        try:
            return paths.socket_file().stat().st_ino != self._inode
        except FileNotFoundError:
            self.exit(Problem("The engine's socket was removed, so no client could reach it."))

    def _tick(self) -> None:
        """Send readings every second, and exit once the engine has been unused for too long.

        The loop ends when rank 0 takes over the socket from the launcher, and then clients are told to reconnect.
        """
        while not self._has_moved():
            self.emit(m.Readings(self.read_ranks()))
            with self._lock:
                if self._attached or (self._busy and self._keep_warm_s):
                    self._last_used_at = time.monotonic()
                elif time.monotonic() - self._last_used_at > self._keep_warm_s:
                    self.exit(Problem("The engine had no client, and freed its chips."))
            time.sleep(TICK_SECONDS)
        with self._lock:
            self._replies.clear()  # The clients will send these requests again to rank 0.
            for client in self._attached:
                client.send(m.Moved())
