"""The queue of replies, questions and changes of options, which the ranks take one at a time."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from tpuchat.engine.server.broadcast import Broadcast
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.engine.server.supervisor import Supervisor
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Fingerprints, Problem

MAX_JOBS = 64
SETTLE_SECONDS = 1.0  # Changed files are loaded only once they have stayed the same for this long.
_MAX_SETTLE_SECONDS = 600
_MAX_RELOADS = 3


@dataclass(eq=False)
class QueryJob:
    client: ClientConnection
    command: m.Ask


@dataclass(eq=False)
class LoadJob:
    """A client's wish for an engine with certain options."""

    client: ClientConnection
    command: m.Attach | m.Load

    @property
    def is_restart(self) -> bool:
        return isinstance(self.command, m.Load) and self.command.restart


Job = ReplyStream | QueryJob | LoadJob


class Scheduler:
    """Jobs take turns in the order that they came. They wait here while the ranks load, and outlive a crash."""

    def __init__(self, broadcast: Broadcast) -> None:
        self._wake = asyncio.Event()
        self._broadcast = broadcast
        self.supervisor = Supervisor(broadcast, on_change=self._wake.set)
        self._jobs: deque[Job] = deque()  # A job stays here until it is done.
        self._reloads = 0  # How often the files were loaded again for the job at the head of the queue.

    @property
    def wanted_options(self) -> EngineOptions | None:
        """The options that the engine will have once every queued change is made."""
        changes = self._changes()
        return changes[-1].command.launch.options if changes else self.supervisor.options

    @property
    def is_changing(self) -> bool:
        return bool(self._changes())

    @property
    def can_recover(self) -> bool:
        """Whether ranks that have ended will be started again. A model that did not load would only fail again."""
        replies_are_waiting = any(isinstance(job, ReplyStream) for job in self._jobs)
        return self.is_changing or (self.supervisor.was_ready and replies_are_waiting)

    def add(self, job: Job) -> None:
        if len(self._jobs) >= MAX_JOBS:
            self.refuse(job, Problem(f"The engine already has {MAX_JOBS} requests waiting.", "Try again later."))
            return
        self._jobs.append(job)
        if isinstance(job, LoadJob) and (job.is_restart or self._broadcast.state.trouble):
            self.supervisor.interrupt(Problem("A client restarted it."))  # Its turn might otherwise never come.
        self._wake.set()

    def cancel(self, stream: ReplyStream) -> None:
        """End a reply: at once if it has not started, and otherwise within a few tokens."""
        stream.cancelled = True
        self.supervisor.cancel(stream.id)
        if not stream.has_started:
            stream.end()
            self._remove(stream)

    def refuse(self, job: Job, problem: Problem) -> None:
        if isinstance(job, ReplyStream):
            job.end(problem)
        else:
            job.client.refuse(job.command.id, problem)
        self._remove(job)

    def refuse_all(self, problem: Problem) -> None:
        for job in list(self._jobs):
            self.refuse(job, problem)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if not await self._run_next_job():
                await self._wake.wait()

    async def _run_next_job(self) -> bool:
        """Take the next action. Return False if there is none until a job comes or the ranks' state changes."""
        # Only a change can go ahead without ready ranks, since it is going to replace them.
        runnable = self._jobs if self.supervisor.is_ready else self._changes()
        if not (job := next(iter(runnable), None)):
            return await self._recover()
        try:
            if not isinstance(job, LoadJob) and await self._reload_changed_files(job):
                return True
            if job in self._jobs:  # It may have been cancelled while the files were looked at.
                await self._run_job(job)
        except Failure as failure:
            self.refuse(job, failure.problem)
        self._remove(job)
        return True

    async def _run_job(self, job: Job) -> None:
        if isinstance(job, ReplyStream):
            await self.supervisor.generate(job.request_for_ranks(), job.apply)
            await job.wait_until_saved()
        elif isinstance(job, QueryJob):
            job.client.send(await self.supervisor.ask(job.command))
        else:
            await self._change(job)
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
        for question in [job for job in self._jobs if isinstance(job, QueryJob)]:
            self.refuse(question, problem)
        if not self._broadcast.state.problem:
            self._broadcast.publish(m.Failed(problem))
        return False

    async def _change(self, change: LoadJob) -> None:
        supervisor, launch = self.supervisor, change.command.launch
        is_attach, running = isinstance(change.command, m.Attach), supervisor.options
        if change.is_restart or not (running and supervisor.is_running):
            await supervisor.start(launch)
        elif launch.options == running and is_attach:
            self._broadcast.replay_to(change.client)
        elif launch.options == running:
            await self._reload_changed_files(change)
        elif is_attach:
            await self._replace_idle_engine(change, running)
        elif not (self._can_reconfigure(launch.options, running) and await supervisor.reconfigure(launch)):
            await supervisor.start(launch)

    async def _replace_idle_engine(self, change: LoadJob, running: EngineOptions) -> None:
        """Load a new client's options. The old ranks do not judge them, as it may have another token or Python."""
        launch, loaded = change.command.launch, self._broadcast.state.loaded
        if (
            loaded
            and (loaded.setup.adapter or launch.options.adapter)
            and self._can_reconfigure(launch.options, running)
        ):
            with suppress(Failure):
                if await self.supervisor.reconfigure(launch):  # Only the adapter differed.
                    return
        change.client.send(m.Notice(f"Replacing the idle engine that holds {running.model}."))
        await self.supervisor.start(launch)

    def _can_reconfigure(self, wanted: EngineOptions, running: EngineOptions) -> bool:
        """Whether the running ranks can plan for these options, which they do for their own hardware."""
        return self.supervisor.is_ready and (wanted.device, wanted.hosts) == (running.device, running.hosts)

    async def _reload_changed_files(self, job: Job) -> bool:
        """If the files on disk are not those that were loaded, begin to load them. Return whether that was needed."""
        supervisor = self.supervisor
        fingerprints = await supervisor.fingerprint_files()
        if not (supervisor.is_ready and supervisor.launch):
            return True
        if not (changed := supervisor.changed_files(fingerprints)):
            return False
        names = " and ".join(changed)
        self._reloads += 1
        if self._reloads > _MAX_RELOADS or not await self._wait_until_settled(fingerprints, job):
            raise Failure(f"The files of {names} keep changing.", "Wait for the save to end, or chat with a copy.")
        self._broadcast.send_transient(m.Notice(f"The files of {names} have changed, so they are being loaded again."))
        if not (supervisor.is_ready and await supervisor.reconfigure(supervisor.launch)):
            await supervisor.start(supervisor.launch)
        return True

    async def _wait_until_settled(self, fingerprints: Fingerprints, job: Job) -> bool:
        """Wait for a save that may be under way. Return False if it does not end, or the job is cancelled."""
        self._broadcast.publish(m.Progress(m.Phase.LOADING, "Waiting for the model's files to settle"))
        deadline, before = time.monotonic() + _MAX_SETTLE_SECONDS, None
        while fingerprints != before and job in self._jobs and self.supervisor.is_ready and time.monotonic() < deadline:
            await asyncio.sleep(SETTLE_SECONDS)
            before, fingerprints = fingerprints, await self.supervisor.fingerprint_files()
        self._broadcast.publish(m.Progress(m.Phase.IDLE))
        return fingerprints == before

    def _changes(self) -> list[LoadJob]:
        return [job for job in self._jobs if isinstance(job, LoadJob)]

    def _remove(self, job: Job) -> None:
        if job in self._jobs:
            if job is self._jobs[0]:
                self._reloads = 0
            self._jobs.remove(job)
