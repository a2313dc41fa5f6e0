"""Downloads models in the background while the user does other things."""

import asyncio
from collections.abc import Callable

from tpuchat import logs
from tpuchat.client import subcommand


class Downloads:
    """The downloads of this run. Each one is a `tpuchat models download` subprocess."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.progress: dict[str, str] = {}  # The latest progress line of each running download, by model.
        self.failures: dict[str, str] = {}
        self._notify = notify
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, model: str) -> None:
        if model not in self.progress:
            self.failures.pop(model, None)
            self.progress[model] = "Starting"
            self._tasks[model] = asyncio.create_task(self._fetch(model))

    async def cancel(self, *models: str) -> None:
        """Stop these downloads. A later download of the same model keeps at least the files that are whole."""
        for model in models:
            if task := self._tasks.pop(model, None):
                task.cancel()
                await asyncio.wait([task])
                self.progress.pop(model, None)

    async def _fetch(self, model: str) -> None:
        try:
            await subcommand.run(["models", "download"], model, dict, lambda note: self.progress.update({model: note}))
            self._notify(f"{model} is downloaded.")
        except Exception as error:
            self.failures[model] = str(logs.client_problem(error))
            self._notify(self.failures[model])
        finally:
            del self.progress[model]
