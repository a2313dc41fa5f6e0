"""Running a command's work against the engine, with its progress and notices on stderr."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tpuchat.cli import output
from tpuchat.config.settings import Settings
from tpuchat.protocol import messages as m
from tpuchat.session.session import Observer, Session
from tpuchat.session.wording import describe_compile

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_LINES = 10


class Reporter(Observer):
    """Shows what the engine is doing: as one changing line on a terminal, and as occasional lines in a log."""

    session: Session

    def __init__(self, logs_routine_activity: bool = True) -> None:
        """Without `logs_routine_activity`, a log gets no line for the ordinary work of a model that is loaded."""
        self._logs_routine_activity = logs_routine_activity
        self.notices: list[str] = []
        self._work = ""  # The command's own progress, which says more than the engine's.
        self._last_line = ("", 0.0)

    def show_progress(self, text: str) -> None:
        self._work = text
        self._show(text)

    def engine_changed(self, event: m.StateEvent | None) -> None:
        engine = self.session.engine
        if isinstance(event, m.Compiled):
            is_earlier = not self.session.client.is_attached  # A running engine replays its compiles to a new client.
            if not is_earlier and (event.compile.rank == 0 or event.compile.unexpected):
                output.note(describe_compile(event.compile))
            return
        is_working = engine.loaded and not (engine.trouble or engine.is_held_by_a_compile)
        is_news = self.session.client.is_attached and (self._logs_routine_activity or not is_working)
        if not engine.problem and (is_news or sys.stderr.isatty()):  # A terminal's one line is always kept current.
            self._show((is_working and self._work) or engine.activity)

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
            output.note(text)

    def _show(self, text: str) -> None:
        last_text, shown_at = self._last_line
        if sys.stderr.isatty():
            output.progress(text)
        elif text not in ("", last_text) and time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES:
            self._last_line = (text, time.monotonic())
            output.note(text)


def with_engine(settings: Settings, keep: bool, work: Callable[[Session, Reporter], Awaitable[_Result]]) -> _Result:
    """Run `work` in a session that saves no chat, and then leave the engine.

    The work loads what it needs with `session.controller.use`. If the user named no model, the session's settings are
    those of the running engine, or name the default model.
    """
    reporter = Reporter()
    reporter.session = session = Session(settings, reporter, keep_warm=keep, saves=False)

    async def run() -> _Result:
        try:
            if "model" not in settings.chosen:
                await session.controller.start("")
                await session.client.wait_until_loaded()
            return await work(session, reporter)
        finally:
            session.observer = Observer()
            await session.close(keep)
            output.progress("")

    return asyncio.run(run())
