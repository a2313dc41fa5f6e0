"""The connection from the launcher, or from rank 0, to the front."""

import os
import queue
import socket
import threading
from typing import NoReturn

import msgspec

from tpuchat import exits, paths
from tpuchat.engine.failures import describe
from tpuchat.protocol import messages as m
from tpuchat.protocol import queries, wire
from tpuchat.protocol.records import Problem

_READ_BYTES = 256 * 1024


class FrontLink:
    """A thread sorts what the front sends into `jobs` and `quick_questions`. Any thread may send."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[m.Generate | m.Ask] = queue.SimpleQueue()  # The front sends one at a time.
        self.quick_questions: queue.SimpleQueue[m.Ask] = queue.SimpleQueue()  # These are answered during a reply.
        self.cancelled_id: str | None = None
        self._socket, self._sending = socket.socket(socket.AF_UNIX), threading.Lock()
        with paths.socket_address(paths.RANKS_SOCKET) as address:
            self._socket.connect(address)
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, event: m.RankEvent) -> None:
        data = wire.frame(event)
        with self._sending:
            self._socket.sendall(data)

    def answer(self, question: m.Ask, value: object) -> None:
        self.send(m.Answer(question.id, msgspec.Raw(msgspec.msgpack.encode(value))))

    def exit(self, why: Problem) -> NoReturn:
        """Report a fatal problem, and exit the process immediately. Safe to call from any thread.

        A normal shutdown is not an option, because a rank that unwinds would hang in the process group's exit barrier.
        """
        try:
            exits.write_reason(why)
            self.send(m.Failed(why))  # The file cannot be written on a full disk.
        finally:
            os._exit(1)

    def _receive(self) -> None:
        parser = wire.Parser(wire.COMMANDS)
        try:
            while data := self._socket.recv(_READ_BYTES):
                for command in parser.feed(data):
                    self._sort(command)
        except Exception as error:
            self.exit(describe(error, "Reading a message from the front"))
        os._exit(1)  # The front is gone.

    def _sort(self, command: m.Command) -> None:
        match command:
            case m.Cancel():
                self.cancelled_id = command.id
            case m.Ask() if not isinstance(command.query, queries.WAIT_THEIR_TURN):
                self.quick_questions.put(command)
            case m.Generate() | m.Ask():
                self.jobs.put(command)
