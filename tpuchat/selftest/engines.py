"""Gives each check a running engine. Checks that want the same one share it."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from tpuchat.bench.timing import TimedEngine
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware
from tpuchat.selftest import models

_MOST_FAILED_STARTS = 2  # Each may have waited a minute for busy chips.


class Engines:
    def __init__(self, folder: Path, asked_for: EngineOptions, on_activity: Callable[[str], None]) -> None:
        """`folder` gets the models. Of `asked_for`, only the device and the size of the group count."""
        self.asked_for = asked_for
        self.notices: list[str] = []
        self.activity = ""
        self._folder, self._on_activity = folder, on_activity
        self._hardware: Hardware | None = None
        self._engine: TimedEngine | None = None
        self._failed_starts: dict[tuple[str | None, int | str], list[Failure]] = {}  # By model and group size.
        self._running = AsyncExitStack()

    async def build_model(self, model: str = "tiny") -> models.Reference:
        self.report(f"Building the {model} model")
        return await models.build(model, self._folder / model)

    async def get(self, model: str = "tiny", tp: int = 1) -> TimedEngine:
        """Return an engine that has compiled all of its shapes."""
        options = EngineOptions(
            model=str(self._folder / model),
            device=self.asked_for.device,
            dtype="float32" if model == "tiny" else "auto",  # The wide one runs as a user's model would.
            compile="always",
            tp=tp,
        )
        if not (self._engine and self._engine.loaded.options == options):
            await self.stop()
            await self.build_model(model)
            self._engine = await self._start(options)
        self.report("Running the model")
        return self._engine

    async def hardware(self) -> Hardware:
        return self._hardware or (await self.get()).loaded.hardware

    def report(self, activity: str) -> None:
        self.activity = activity
        self._on_activity(activity)

    async def stop(self) -> None:
        self._engine = None
        await self._running.aclose()

    async def _start(self, options: EngineOptions) -> TimedEngine:
        failures = self._failed_starts.setdefault((options.model, options.tp), [])
        if len(failures) == _MOST_FAILED_STARTS:
            raise failures[-1]
        try:
            starting = TimedEngine.running(options, self.report, self.notices.append)
            engine = await self._running.enter_async_context(starting)
        except Failure as failure:
            failures.append(failure)
            raise
        self._hardware = engine.loaded.hardware
        return engine
