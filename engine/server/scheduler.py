"""The queue of replies, queries and changes of options, which the ranks take one at a time."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from tpuchat.engine.server.broadcast import Broadcast
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.engine.server.reloading import Reloader
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.engine.server.supervisor import Supervisor
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import ScoreWindows
from tpuchat.protocol.records import Problem

MAX_JOBS = 64


@dataclass(eq=False)
class QueryJob:
    client: ClientConnection
    command: m.Ask


@dataclass(eq=False)
class LoadJob:
    """A request to run the engine with certain options."""

    client: ClientConnection
    command: m.Attach | m.Load

    @property
    def is_restart(self) -> bool:
        return isinstance(self.command, m.Load) and self.command.restart


Job = ReplyStream | QueryJob | LoadJob


def _is_background(job: Job) -> bool:
    if isinstance(job, QueryJob):
        return isinstance(job.command.query, ScoreWindows)
    return isinstance(job, ReplyStream) and job.is_background


class InUse(Failure):
    """Loading a client's options would take the engine from under another client."""

    def __init__(self, held: EngineOptions | None) -> None:
        model = (held and held.model) or "the default model"
        fix = "To share it, give no model and no engine options. `tpuchat engine stop` ends it."
        super().__init__(f"The engine is in use by another client, with {model}.", fix)


class Scheduler:
    """Jobs take turns in the order that they came, except that a chat's message goes ahead of background work.

    They wait here while the ranks load, and outlive a crash.
    While the ranks are not ready, a LoadJob goes first, so the replies that are waiting get the newest options.
    """

    def __init__(self, broadcast: Broadcast) -> None:
        self._wake = asyncio.Event()
        self._broadcast = broadcast
        self.supervisor = Supervisor(broadcast, on_change=self._wake.set)
        self._jobs: deque[Job] = deque()  # A job stays here until it is done.
        self._reloader = Reloader(self.supervisor, broadcast)

    @property
    def wanted_options(self) -> EngineOptions | None:
        """The options that the engine will have once every queued change is made."""
        changes = self._load_jobs()
        return changes[-1].command.launch.options if changes else self.supervisor.options

    @property
    def is_changing(self) -> bool:
        return bool(self._load_jobs())

    @property
    def can_recover(self) -> bool:
        """Whether ranks that have ended will be started again. A model that did not load would only fail again."""
        replies_are_waiting = any(isinstance(job, ReplyStream) for job in self._jobs)
        return self.is_changing or (self.supervisor.was_ready and replies_are_waiting)

    def add(self, job: Job) -> None:
        is_restart = isinstance(job, LoadJob) and job.is_restart
        if len(self._jobs) >= MAX_JOBS and not is_restart:  # A full queue may be the very reason for a restart.
            self.refuse(job, Problem(f"The engine already has {MAX_JOBS} requests waiting.", "Try again later."))
            return
        self._jobs.insert(self._place_for(job), job)
        if is_restart or (isinstance(job, LoadJob) and self._broadcast.state.trouble):
            self.supervisor.interrupt(Problem("A client restarted it."))  # Its turn might otherwise never come.
        self._wake.set()

    def cancel(self, stream: ReplyStream) -> None:
        """End a reply: at once if it has not started, and otherwise within a few tokens."""
        stream.cancelled = True
        self.supervisor.cancel(stream.id)
        if not stream.has_started:
            stream.end()
            self._remove(stream)

    def refuse(self, job: Job, problem: Problem, in_use: bool = False) -> None:
        if isinstance(job, ReplyStream):
            job.end(problem)
        else:
            job.client.refuse(job.command.id, problem, in_use)
        self._remove(job)

    def refuse_all(self, problem: Problem) -> None:
        for job in list(self._jobs):
            self.refuse(job, problem)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if not await self._run_next_job():
                await self._wake.wait()

    def _place_for(self, job: Job) -> int:
        """A chat's message goes ahead of waiting background work, but not of the first job, which may be running."""
        place = len(self._jobs)
        if isinstance(job, ReplyStream) and not job.is_background:
            while place > 1 and _is_background(self._jobs[place - 1]):
                place -= 1
        return place

    async def _run_next_job(self) -> bool:
        """Take the next action. Return False if there is none until a job comes or the ranks' state changes."""
        runnable = self._jobs if self.supervisor.is_ready else self._load_jobs()
        if not (job := next(iter(runnable), None)):
            return await self._recover()
        try:
            if not isinstance(job, LoadJob) and await self._reload_changed_files(job):
                return True
            if job in self._jobs:  # It may have been cancelled while the files were looked at.
                await self._run_job(job)
        except Failure as failure:
            self.refuse(job, failure.problem, in_use=isinstance(failure, InUse))
        self._remove(job)
        return True

    async def _run_job(self, job: Job) -> None:
        if isinstance(job, ReplyStream):
            await self.supervisor.generate(job.request_for_ranks(), job.apply)
            await job.wait_until_saved()
        elif isinstance(job, QueryJob):
            job.client.send(await self.supervisor.ask(job.command))
        else:
            await self._load(job)
            job.client.answer(job.command.id)

    async def _recover(self) -> bool:
        """After a crash, start the ranks again if replies are waiting, and otherwise tell the clients."""
        supervisor = self.supervisor
        if not (problem := supervisor.why_ended):
            return False
        if supervisor.launch and self.can_recover:
            if not self._broadcast.state.problem:
                self._broadcast.send_transient(
                    m.Notice(f"{problem.cause} Starting again, for the messages that are waiting.")
                )
            await supervisor.start(supervisor.launch)
            return True
        for query in [job for job in self._jobs if isinstance(job, QueryJob)]:
            self.refuse(query, problem)
        if not self._broadcast.state.problem:
            self._broadcast.publish(m.Failed(problem))
        return False

    async def _load(self, job: LoadJob) -> None:
        """Apply a job's options as cheaply as possible: reuse the ranks, reconfigure them, or restart them."""
        supervisor, launch, current = self.supervisor, job.command.launch, self.supervisor.options
        is_attach = isinstance(job.command, m.Attach)
        if job.is_restart or not (current and supervisor.is_running):
            await supervisor.start(launch)
        elif launch.options == current and is_attach:
            self._broadcast.replay_to(job.client)
        elif launch.options == current:
            await self._reload_changed_files(job)
        elif is_attach:
            await self._replace_idle_engine(job, current)
        else:
            applied = self._can_reconfigure(launch.options, current) and await supervisor.reconfigure(launch)
            if not applied:
                await supervisor.start(launch)

    async def _replace_idle_engine(self, job: LoadJob, current: EngineOptions) -> None:
        """Load a new client's options.

        A refusal by the old ranks is ignored, since the new client may have another Hugging Face token or Python.
        """
        still_attaching = {one.client for one in self._load_jobs() if isinstance(one.command, m.Attach)}
        if self._broadcast.clients - still_attaching:  # It was let in to share another's change, which was refused.
            raise InUse(current)
        launch, loaded = job.command.launch, self._broadcast.state.loaded
        has_an_adapter = loaded and (loaded.setup.adapter or launch.options.adapter)
        if has_an_adapter and self._can_reconfigure(launch.options, current):
            with suppress(Failure):
                if await self.supervisor.reconfigure(launch):  # Only the adapter differed.
                    return
        job.client.send(m.Notice(f"Replacing the idle engine that holds {current.model}."))
        await self.supervisor.start(launch)

    def _can_reconfigure(self, wanted: EngineOptions, current: EngineOptions) -> bool:
        """Whether the running ranks can plan for these options, which they do for their own hardware."""
        return self.supervisor.is_ready and (wanted.device, wanted.hosts) == (current.device, current.hosts)

    async def _reload_changed_files(self, job: Job) -> bool:
        return await self._reloader.reload_if_changed(lambda: job in self._jobs)

    def _load_jobs(self) -> list[LoadJob]:
        return [job for job in self._jobs if isinstance(job, LoadJob)]

    def _remove(self, job: Job) -> None:
        if job in self._jobs:
            if job is self._jobs[0]:
                self._reloader.reset_count()
            self._jobs.remove(job)
