"""Starts, watches and ends the ranks, and makes sure that whatever is sent to them gets an answer."""

import asyncio
import logging
import secrets
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from tpuchat import paths
from tpuchat.catalog import fingerprints
from tpuchat.engine.server.broadcast import Broadcast
from tpuchat.engine.server.health import Health
from tpuchat.engine.server.ranks import Ranks
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import Reconfigure
from tpuchat.protocol.records import Fingerprints, Problem

log = logging.getLogger(__name__)
Response = m.Answer | m.ReplyEvent


class Supervisor:
    """Holds one launch of the ranks at a time. `on_change` is called when they become ready, and when they end."""

    def __init__(self, broadcast: Broadcast, on_change: Callable[[], None]) -> None:
        self.launch: m.Launch | None = None
        self.device: str | None = None
        self.was_ready = False  # Whether the latest launch got as far as serving.
        self._broadcast, self._on_change = broadcast, on_change
        self._ranks: Ranks | None = None
        self._running: asyncio.Task[Problem] | None = None
        self._health = Health()
        self._files: Fingerprints = {}
        self._waiting: dict[str, Callable[[Response], None]] = {}  # By the id of the request.

    @property
    def options(self) -> EngineOptions | None:
        return self.launch.options if self.launch else None

    @property
    def is_running(self) -> bool:
        return self._running is not None and not self._running.done()

    @property
    def is_ready(self) -> bool:
        return self._ranks is not None and self._ranks.is_ready

    @property
    def why_ended(self) -> Problem | None:
        return self._running.result() if self._running and self._running.done() else None

    @property
    def pids(self) -> list[int]:
        return self._ranks.pids if self._ranks and self.is_running else []

    async def start(self, launch: m.Launch) -> None:
        """End the ranks that there are, and start new ones without waiting for them to load."""
        await self.stop(Problem("A client restarted it."))
        log.info("Starting the ranks for %s", launch.options.model or "the default model")
        self.launch, self.device, self.was_ready, self._files, self._health = launch, None, False, {}, Health()
        self._broadcast.publish(m.Restarted())
        self._ranks = Ranks(launch, self._on_event)
        self._running = asyncio.create_task(self._ranks.run())
        self._running.add_done_callback(self._on_end)

    def interrupt(self, why: Problem) -> None:
        """Begin to end the ranks."""
        if self._ranks:
            self._ranks.stop(why)

    async def stop(self, why: Problem) -> None:
        """End the ranks, and wait until their chips are free."""
        self.interrupt(why)
        if self._running:
            await asyncio.wait([self._running])

    async def generate(self, request: m.Generate, on_record: Callable[[m.ReplyEvent], None]) -> None:
        """Have the ready ranks write a reply. If they end first, its last record is a refusal."""
        done = asyncio.Event()

        def handle(record: Response) -> None:
            assert not isinstance(record, m.Answer)
            on_record(record)
            if isinstance(record, m.Refused) or (isinstance(record, m.Snapshot) and record.reply.finish_reason):
                done.set()

        await self._exchange(request, handle, done)

    def cancel(self, reply_id: str) -> None:
        if self._ranks and reply_id in self._waiting:
            self._ranks.send(m.Cancel(reply_id))

    async def ask(self, question: m.Ask) -> Response:
        """Return rank 0's answer to a question, or a refusal if there is no rank 0 to give one."""
        responses: list[Response] = []
        done = asyncio.Event()

        def handle(response: Response) -> None:
            responses.append(response)
            done.set()

        await self._exchange(question, handle, done)
        return responses[0]

    async def reconfigure(self, launch: m.Launch) -> bool:
        """Ask the ready ranks to take on new options or files. Return False if that needs a restart.

        Raise Failure if these could not be loaded at all, which leaves the ranks as they were.
        """
        response = await self.ask(m.Ask(secrets.token_hex(8), Reconfigure(launch.options)))
        if isinstance(response, m.Refused):
            raise Failure.of(response.problem)
        assert isinstance(response, m.Answer)
        if applied := msgspec.msgpack.decode(response.value, type=bool):
            self.launch = launch
        return applied

    async def fingerprint_files(self) -> Fingerprints:
        """Fingerprint the local files that the ranks loaded. This uses a thread, since a network disk may be slow."""
        return await asyncio.to_thread(fingerprints.take, list(self._files)) if self._files else {}

    def changed_files(self, now: Fingerprints) -> list[str]:
        return [path for path, loaded in self._files.items() if now.get(path, loaded) != loaded]

    def tick(self) -> None:
        """Send the ranks' readings, which also tell clients that the front is alive. Call this every second."""
        state = self._broadcast.state
        if self.is_running and self._health.has_heartbeats:
            readings = self._health.tick(state.progress.phase, state.is_held_by_a_compile)
        else:
            readings = self._health.tick_while_starting(self.pids)
        self._broadcast.publish(m.Readings(readings))
        if self.is_running and self._health.should_give_up:
            self.interrupt(Problem(f"{state.trouble}, so the engine was ended.", f"The log is {paths.log_file()}"))

    async def _exchange(
        self, request: m.Generate | m.Ask, handle: Callable[[Response], None], done: asyncio.Event
    ) -> None:
        if not (self._ranks and self.is_running and self.was_ready):
            handle(m.Refused(request.id, Problem("No model is loaded yet.", "Wait for the engine, then try again.")))
            return
        self._waiting[request.id] = handle
        self._ranks.send(request)
        try:
            await done.wait()
        finally:
            del self._waiting[request.id]

    def _on_event(self, event: m.RankEvent) -> None:
        if isinstance(event, Response):
            if handle := self._waiting.get(event.id):
                handle(event)
        elif isinstance(event, m.Heartbeats):
            self._health.record_heartbeats(event.readings)
        elif isinstance(event, m.Planned):
            assert self.launch
            self.launch = replace(self.launch, options=replace(self.launch.options, model=event.model))
            self.device, self._files = event.device, event.files
            self._broadcast.forget_adapter_notices()
        else:
            self._broadcast.publish(event)
            if isinstance(event, m.Ready):
                self._files = event.loaded.tokenizer_files | self._files
                self.was_ready = True
                self._on_change()

    def _on_end(self, running: asyncio.Task[Problem]) -> None:
        self._on_change()
        if not running.cancelled():
            problem = running.result()
            log.info("The ranks have ended: %s", problem.cause)
            unanswered = replace(problem, cause=f"The engine ended during this request. {problem.cause}")
            for request_id, handle in self._waiting.items():
                handle(m.Refused(request_id, unanswered))
