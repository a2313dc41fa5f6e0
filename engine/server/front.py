"""The engine's socket: it handles each client's commands, and decides when the engine exits."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any

from tpuchat import chips, exits, paths
from tpuchat.engine.failures import describe
from tpuchat.engine.server.broadcast import Broadcast
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.engine.server.scheduler import InUse, LoadJob, QueryJob, Scheduler
from tpuchat.protocol import messages as m
from tpuchat.protocol import queries, wire
from tpuchat.protocol.records import Problem

log = logging.getLogger(__name__)
TICK_SECONDS = 1.0
_FIRST_CLIENT_SECONDS = 60
_ENDED_REPLIES_KEPT = 16


class Front:
    """The server that clients connect to. It starts before the ranks, outlives them, and never blocks on them."""

    def __init__(self) -> None:
        self._broadcast = Broadcast()
        self._scheduler = Scheduler(self._broadcast)
        self._supervisor = self._scheduler.supervisor
        self._clients = self._broadcast.clients  # Those that have attached.
        self._replies: dict[str, ReplyStream] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._keep_warm_s: float = _FIRST_CLIENT_SECONDS
        self._why_exit: asyncio.Future[Problem] = asyncio.get_running_loop().create_future()

    def exit(self, why: Problem) -> None:
        """Make `run` end the ranks, save every reply as far as it got, and return."""
        if not self._why_exit.done():
            log.info("Exiting: %s", why.cause)
            self._why_exit.set_result(why)

    async def run(self) -> None:
        with paths.socket_address() as address:  # The engine's lock is held, so any socket here is a dead engine's.
            server = await asyncio.start_unix_server(self._accept, address)
        paths.socket_file().chmod(0o600)
        loops = [self._start_task(loop) for loop in (self._scheduler.run(), self._tick(), self._watch_files())]
        why = await self._why_exit

        server.close()
        for task in loops:
            task.cancel()
        self._scheduler.refuse_all(why)
        crash = self._supervisor.why_ended
        await self._supervisor.stop(why)
        exits.forget_reason()  # A rank may have blamed another one that was being stopped.
        if crash:
            exits.write_reason(crash)  # `engine status` reports it until the next start.
        await asyncio.gather(*(stream.wait_until_saved() for stream in self._replies.values()))
        self._broadcast.publish(m.Failed(why, is_final=True))
        await asyncio.gather(*(client.close() for client in self._clients))

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background. If it raises, the engine exits and tells its clients why."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.exit(describe(error, "The engine's front"))

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._start_task(self._serve(ClientConnection(reader, writer)))

    async def _serve(self, client: ClientConnection) -> None:
        """Do the handshake with one client, and handle its commands until it disconnects."""
        commands = client.commands()
        try:
            hello = await anext(commands, None)
            client.send(m.Hello(wire.VERSION, os.getpid()))
            if isinstance(hello, m.Hello) and hello.version == wire.VERSION:
                client.send(self._status())
                async for command in commands:
                    if not self._why_exit.done():
                        self._handle(command, client)
        except Exception as error:  # One client's fault must not cost the others their engine.
            client.send(m.Failed(describe(error, "Handling a command")))
        self._detach(client)
        await client.close()

    def _handle(self, command: m.Command, client: ClientConnection) -> None:
        match command:
            case m.Attach() | m.Load():
                self._attach_or_load(command, client)
            case m.Leave():
                self._leave(client, command.keep)
            case m.Shutdown():
                self.exit(Problem("The engine was stopped by another command."))
            case m.Generate() if client in self._clients:
                self._accept_request(command, client)
            case m.Follow() if command.id in self._replies:
                self._replies[command.id].follow(client)
            case m.Unfollow() if command.id in self._replies:
                self._replies[command.id].unfollow(client)
            case m.Cancel() if command.id in self._replies:
                self._scheduler.cancel(self._replies[command.id])
            case m.Ask() if isinstance(command.query, queries.WAIT_THEIR_TURN):
                self._scheduler.add(QueryJob(client, command))
            case m.Ask():
                self._start_task(self._answer_at_once(command, client))
            case m.Generate() | m.Follow():
                client.refuse(command.id, Problem("The engine that was writing this reply has ended."))

    def _attach_or_load(self, command: m.Attach | m.Load, client: ClientConnection) -> None:
        """Attach a client or queue its change, unless that would take the engine from under another client."""
        wanted, state = self._scheduler.wanted_options, self._broadcast.state
        same_options = command.launch.options == wanted
        restarts_a_healthy_engine = isinstance(command, m.Load) and command.restart and not state.trouble
        would_disrupt = restarts_a_healthy_engine or not same_options
        if same_options and self._runs_on_other_chips_than(command.launch):
            cause = "The running engine was started with another TPU_VISIBLE_DEVICES."
            client.refuse(command.id, Problem(cause, "Run `tpuchat engine stop` first, or unset the variable."))
            return
        if would_disrupt and self._is_used_by_others(client):
            if not state.problem:
                client.refuse(command.id, InUse(wanted).problem, in_use=True)
                return
            if not same_options:  # An engine that has failed may be taken over.
                self._dismiss_others(client)
        self._clients.add(client)
        if isinstance(command, m.Attach):
            client.keep_warm_s = command.keep_warm_s
            if same_options and self._supervisor.is_running and not self._scheduler.is_changing:
                self._broadcast.replay_to(client)
                client.answer(command.id)
                return
        self._scheduler.add(LoadJob(client, command))

    def _runs_on_other_chips_than(self, wanted: m.Launch) -> bool:
        """A client that names no chips is content with any, as after a new login."""
        running = self._supervisor.launch if self._supervisor.is_running else None
        choice = chips.choice_in(wanted.environment)
        return bool(running and choice and choice != chips.choice_in(running.environment))

    def _accept_request(self, request: m.Generate, client: ClientConnection) -> None:
        earlier = {index: self._replies[id] for index, id in request.unfinished_turns.items() if id in self._replies}
        for old in [id for id, stream in self._replies.items() if stream.is_saved][:-_ENDED_REPLIES_KEPT]:
            del self._replies[old]
        self._replies[request.id] = stream = ReplyStream(request, earlier)
        stream.follow(client)  # This also tells the client that its request has been accepted.
        self._start_task(stream.save_until_ended())
        self._scheduler.add(stream)

    async def _answer_at_once(self, question: m.Ask, client: ClientConnection) -> None:
        client.send(await self._supervisor.ask(question))

    def _leave(self, client: ClientConnection, keep: bool) -> None:
        """Detach a client. If it is the last and does not keep the engine, cancel the replies that it follows.

        The engine then exits, once any other replies have finished.
        """
        should_exit = not keep and self._clients <= {client}
        if should_exit:
            client.keep_warm_s = 0
            for stream in self._unfinished_replies():
                if client in stream.followers:
                    self._scheduler.cancel(stream)
        self._detach(client)
        if self._why_exit.done():
            client.send(m.Left("exiting"))
        else:
            client.send(m.Left("finishing" if should_exit else "staying"))

    def _detach(self, client: ClientConnection) -> None:
        for stream in self._unfinished_replies():
            if stream.followers == {client} and not stream.goes_to_history:  # Nobody could ever read it.
                self._scheduler.cancel(stream)
        for stream in self._replies.values():
            stream.unfollow(client)
        if client in self._clients:
            self._clients.remove(client)
            self._keep_warm_s = client.keep_warm_s
            self._exit_if_unused(idle_s=0)

    def _dismiss_others(self, client: ClientConnection) -> None:
        """End the other clients of an engine that has failed, so that another model never answers their messages."""
        why = Problem("Another client has started the engine with other options.")
        for stream in self._unfinished_replies():
            if client not in stream.followers:
                self._scheduler.refuse(stream, why)
        for other in self._clients - {client}:
            self._clients.remove(other)
            other.send(m.Failed(why))
            self._start_task(other.close())

    def _unfinished_replies(self) -> list[ReplyStream]:
        return [stream for stream in self._replies.values() if not (stream.ended or stream.cancelled)]

    def _is_used_by_others(self, client: ClientConnection) -> bool:
        return bool(self._clients - {client}) or any(client not in one.followers for one in self._unfinished_replies())

    def _status(self) -> m.Status:
        supervisor, state = self._supervisor, self._broadcast.state
        return m.Status(
            options=self._scheduler.wanted_options,
            running=supervisor.is_running or self._scheduler.is_changing,
            ready=supervisor.is_ready,
            busy=bool(self._unfinished_replies()),
            clients=len(self._clients),
            device=supervisor.device,
            pids=supervisor.pids,
            activity=state.activity or state.compile_activity,
            warm_up=state.warm_up_progress,
            problem=supervisor.why_ended or (Problem(f"{state.trouble}.") if state.trouble else None),
        )

    def _exit_if_unused(self, idle_s: float) -> None:
        if self._clients:
            return
        if (problem := self._broadcast.state.problem) and not self._scheduler.can_recover:
            self.exit(problem)
        elif not self._unfinished_replies() and idle_s >= self._keep_warm_s:
            self.exit(Problem("The engine had no client, and freed its chips."))

    async def _tick(self) -> None:
        socket_file, idle_s = paths.socket_file(), 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._supervisor.tick()
            idle_s = 0 if self._clients or self._unfinished_replies() else idle_s + TICK_SECONDS
            self._exit_if_unused(idle_s)
            if not socket_file.exists():
                self.exit(Problem("The engine's socket was removed, so no client could reach it."))

    async def _watch_files(self) -> None:
        """Tell the attached clients when the model's files change. The scheduler looks again before each job."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._clients:
                changed = self._supervisor.changed_files(await self._supervisor.fingerprint_files())
                if self._supervisor.is_ready and changed != self._broadcast.state.changed_files:
                    self._broadcast.publish(m.FilesChanged(changed))
