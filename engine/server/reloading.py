"""Loads a local model or adapter again when its files have changed."""

import asyncio
import time
from collections.abc import Callable

from tpuchat.engine.server.broadcast import Broadcast
from tpuchat.engine.server.supervisor import Supervisor
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Fingerprints

SETTLE_SECONDS = 1.0  # Changed files are loaded only once they have stayed the same for this long.
_MAX_SETTLE_SECONDS = 600
_MAX_RELOADS = 3


class Reloader:
    """Checks the files before each job. It gives up on a job for which they have changed too often."""

    def __init__(self, supervisor: Supervisor, broadcast: Broadcast) -> None:
        self._supervisor, self._broadcast = supervisor, broadcast
        self._reloads = 0

    def reset_count(self) -> None:
        self._reloads = 0

    async def reload_if_changed(self, is_job_queued: Callable[[], bool]) -> bool:
        """Start a reload if the files have changed. Return True if the job must wait, for that or for new ranks."""
        supervisor = self._supervisor
        fingerprints = await supervisor.fingerprint_files()
        if not (supervisor.is_ready and supervisor.launch):
            return True
        if not (changed := supervisor.changed_files(fingerprints)):
            return False
        names = " and ".join(changed)
        self._reloads += 1
        if self._reloads > _MAX_RELOADS or not await self._wait_until_settled(fingerprints, is_job_queued):
            raise Failure(f"The files of {names} keep changing.", "Wait for the save to end, or chat with a copy.")
        self._broadcast.send_transient(m.Notice(f"The files of {names} have changed, so they are being loaded again."))
        if not (supervisor.is_ready and await supervisor.reconfigure(supervisor.launch)):
            await supervisor.start(supervisor.launch)
        return True

    async def _wait_until_settled(self, latest: Fingerprints, is_job_queued: Callable[[], bool]) -> bool:
        """Wait for a save that may be under way. Return False if it does not end, or the job is cancelled."""
        self._broadcast.publish(m.Progress(m.Phase.LOADING, "Waiting for the model's files to settle"))
        deadline, before = time.monotonic() + _MAX_SETTLE_SECONDS, None
        while latest != before and is_job_queued() and self._supervisor.is_ready and time.monotonic() < deadline:
            await asyncio.sleep(SETTLE_SECONDS)
            before, latest = latest, await self._supervisor.fingerprint_files()
        self._broadcast.publish(m.Progress(m.Phase.IDLE))
        return latest == before
