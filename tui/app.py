import asyncio
import gc
import os
import signal
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from textual.app import App, SystemCommand
from textual.screen import Screen
from textual.theme import BUILTIN_THEMES

from tpuchat import files, paths, themes
from tpuchat.errors import Failure, nearest
from tpuchat.session.session import Observer, Session
from tpuchat.text import visible
from tpuchat.tui import commands
from tpuchat.tui.screens.chat import ChatScreen
from tpuchat.tui.screens.dialogs import AskText, Choose


class ChatApp(App[None]):
    TITLE = "tpuchat"
    CSS_PATH = "app.tcss"

    def __init__(self, session: Session, keep: bool = False) -> None:
        super().__init__()
        self.session = session
        self.keep = keep
        self.crash: Exception | None = None
        self.animation_level = "none"  # Each frame of one is a repaint over SSH.
        self._theme_warnings = self._load_themes()

    def get_theme_variable_defaults(self) -> dict[str, str]:
        """The styles are first read under Textual's own theme."""
        return {"cursor-row-background": "transparent", "cursor-row-style": "bold"}

    def get_default_screen(self) -> ChatScreen:
        self.chat = ChatScreen(self.session)
        return self.chat

    def on_ready(self) -> None:
        """After the first paint."""
        gc.freeze()
        gc.enable()
        for warning in self._theme_warnings:
            self.chat.show_note(warning)
        with suppress(OSError, Failure):  # What was being typed at a hangup.
            self.chat.prompt.put(files.read_text(paths.draft_file()))
            paths.draft_file().unlink()
        if not self.is_headless:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_hangup)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.action_command, "detach")
        self.run_in_background(self.session.start)

    async def on_unmount(self) -> None:
        self.session.observer = Observer()
        await self.session.close(self.keep or self.crash is not None)

    def action_command(self, name: str, argument: str = "") -> None:
        self.run_in_background(partial(commands.BY_NAME[name].run, self, argument))

    async def ask(self, dialog: AskText | Choose) -> str:
        """Empty if the user backs out."""
        answer = await self.push_screen_wait(dialog)
        return answer or ""

    def run_in_background(self, work: Callable[[], Awaitable[None]]) -> None:
        """In the background, with a failure shown in the chat."""

        async def guarded() -> None:
            try:
                await work()
            except Failure as failure:
                self.chat.show_error(failure.problem)
                if self.screen is not self.chat:
                    self.notify(str(failure), severity="error")

        self.run_worker(guarded)  # type: ignore[arg-type]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for command in commands.TABLE:
            where = "  ".join(filter(None, (f"/{command.name}", command.key_label)))
            yield SystemCommand(command.description, where, partial(self._from_palette, command))

    def notify(self, message: str, **options: Any) -> None:
        options["markup"] = False
        super().notify(visible(message), **options)

    def _from_palette(self, command: commands.Command) -> None:
        if command.argument and not command.argument.startswith("["):
            self.chat.prompt.stash()
            self.chat.prompt.put(f"/{command.name} ")
        else:
            self.action_command(command.name)

    def _load_themes(self) -> list[str]:
        loaded, warnings = themes.load_all()
        wanted = self.session.settings.preferences.theme or themes.DEFAULT
        if wanted not in loaded:
            warnings.append(f"There is no theme {wanted!r}. {nearest(wanted, loaded)}")
        for theme in loaded.values():
            self.register_theme(theme)
        self.theme = wanted if wanted in loaded else themes.DEFAULT
        for name in BUILTIN_THEMES.keys() - loaded.keys():
            self.unregister_theme(name)
        return warnings

    def _on_hangup(self) -> None:
        """There is no terminal left to restore. The engine finishes the reply, and waits."""
        self.session.conversation.save()
        if draft := self.chat.prompt.whole_text:
            with suppress(OSError):
                paths.write_atomically(paths.draft_file(), draft.encode(errors="replace"))
        os._exit(128 + signal.SIGHUP)

    def _handle_exception(self, error: Exception) -> None:
        """Textual would print a traceback. The command line sends it to the log instead."""
        self.crash = self.crash or error
        super()._handle_exception(error)
        self._exit_renderables.clear()
