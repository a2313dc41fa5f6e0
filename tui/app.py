"""The Textual application: start-up, shutdown, themes and running commands."""

import asyncio
import gc
import importlib
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from textual.binding import Binding
from textual.theme import BUILTIN_THEMES
from textual.widget import AwaitMount

from tpuchat import files, logs, paths, themes
from tpuchat.errors import Failure, nearest
from tpuchat.session.session import Observer, Session
from tpuchat.text import plural, visible
from tpuchat.tui import commands
from tpuchat.tui.paint import has_256_colours
from tpuchat.tui.paste import PasteSafeApp
from tpuchat.tui.screens.chat import ChatScreen
from tpuchat.tui.screens.dialogs import Dialog
from tpuchat.tui.screens.overlay import Overlay
from tpuchat.tui.widgets.tabs import CHAT

if TYPE_CHECKING:
    from tpuchat.serve.endpoint import Endpoint


class ChatApp(PasteSafeApp):
    """The app. After it exits, `keep` says whether the engine was left running, and `crash` holds any exception."""

    TITLE = "tpuchat"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False  # Ours also searches by what a command does.
    BINDINGS = [
        Binding(command.key, f"press({command.name!r})", command.description, show=False, priority=True)
        for command in commands.TABLE
        if command.key
    ]

    def __init__(self, session: Session, keep: bool = False) -> None:
        super().__init__()
        self.session = session
        self.keep = keep
        self.crash: Exception | None = None
        self.endpoint: Endpoint | None = None  # Set while /serve is on.
        self.animation_level = "none"  # Each frame of an animation would be a repaint over SSH.
        self._theme_warnings = self._load_themes()

    def get_theme_variable_defaults(self) -> dict[str, str]:
        """Give our CSS variables defaults, because the stylesheet is parsed before our theme is applied."""
        return {"cursor-row-background": "transparent", "cursor-row-style": "bold"}

    def get_key_display(self, binding: Binding) -> str:
        """Write keys in the footer as the help does: Ctrl+O, and not ^o."""
        if binding.key_display:
            return binding.key_display
        if binding.key == "escape":
            return "Esc"
        return binding.key if len(binding.key) == 1 else binding.key.title()

    def get_default_screen(self) -> ChatScreen:
        self.chat = ChatScreen(self.session)
        return self.chat

    def on_ready(self) -> None:
        """Do the start-up work that can wait until after the first paint, such as starting the engine."""
        gc.freeze()  # `tpuchat chat` disabled the collector for start-up.
        gc.enable()
        for warning in self._theme_warnings:
            self.chat.show_note(warning)
        with suppress(OSError, Failure):  # Restore the prompt that was being typed when the terminal closed.
            self.chat.prompt.put(files.read_text(paths.draft_file()))
            paths.draft_file().unlink()
        if not self.is_headless:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.hang_up)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_terminate)
        self.run_in_background(self.session.start)

    async def on_unmount(self) -> None:
        self.session.observer = Observer()
        if self.endpoint:
            await self.endpoint.stop()
        await self.session.close(self.keep or self.crash is not None)

    def action_command(self, name: str, argument: str = "") -> None:
        """Run the slash command `name`."""
        self.run_in_background(partial(commands.BY_NAME[name].run, self, argument))

    async def action_press(self, name: str) -> None:
        """Handle a command's key, on any screen. The key of the screen that is open goes back to the chat."""
        from tpuchat.tui.screens.page import Page  # Its widgets are not needed for the first paint.

        page, current = commands.BY_NAME[name].page, self.screen
        if name == "palette":
            await self.action_palette()
        elif not page:
            await self._run_in_the_chat(name)
        elif not isinstance(current, Page):
            await self.action_show_page(page)
        else:
            await self.action_show_page(CHAT if page == current.tab else page, current.argument_for(page))

    async def action_show_page(self, name: str, argument: str = "") -> None:
        """Close every screen and dialog over the chat, and open the screen in `screens/NAME.py`.

        It returns once that screen is mounted, so that the next key finds its widgets.
        """
        if self._needs_an_answer():
            return
        with self.batch_update():
            while self.screen is not self.chat:
                await AwaitMount(top := self.screen, [top])  # Closing it sooner would remove widgets that it needs.
                top.dismiss(None)
            if name != CHAT:  # A screen's module is imported on first use, which keeps the first paint quick.
                screen = getattr(importlib.import_module(f"tpuchat.tui.screens.{name}"), f"{name.title()}Screen")
                await self.push_screen(screen(argument))

    async def action_palette(self) -> None:
        """Open the command palette over the current screen, or close it if it is open."""
        from tpuchat.tui.screens.palette import Palette

        if isinstance(self.screen, Palette):
            self.screen.dismiss(None)
        else:
            await self.push_screen(Palette(), self._from_palette)

    def on_text_selected(self) -> None:
        if text := self.screen.get_selected_text():
            self.copy(text)

    def copy(self, text: str) -> None:
        """Send text to the terminal's clipboard. Nothing confirms that it arrived, so say what it depends on."""
        self.copy_to_clipboard(text)
        needs = "In tmux that needs `set -s set-clipboard on`" if "TMUX" in os.environ else "Not every terminal has it"
        self.notify(f"Copied {plural(len(text), 'character')} by OSC 52. {needs}.")

    async def ask(self, dialog: Dialog[str]) -> str:
        """Show a dialog and return the user's answer, or "" if they cancel it."""
        answer = await self.push_screen_wait(dialog)
        return answer or ""

    def run_in_background(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` in a worker, and show any error in the chat."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                self.show_failure(error)

        self.run_worker(guarded)  # type: ignore[arg-type]

    def show_failure(self, error: Exception) -> None:
        problem = logs.client_problem(error)
        self.chat.show_error(problem)
        if self.screen is not self.chat:
            self.notify(str(problem), severity="error")

    def notify(self, message: str, **options: Any) -> None:
        """Show a toast. The message may hold untrusted text, so markup and control characters have no effect."""
        options["markup"] = False
        super().notify(visible(message), **options)

    def _needs_an_answer(self) -> bool:
        """Return whether a screen is open that must be answered before anything else, and if so, tell the user."""
        for screen in self.screen_stack:
            if isinstance(screen, Overlay) and screen.ANSWER_FIRST:
                self.notify(screen.ANSWER_FIRST)
                return True
        return False

    async def _run_in_the_chat(self, name: str) -> None:
        """Go back to the chat, and run a command there."""
        if name in ("exit", "detach") or not self._needs_an_answer():
            await self.action_show_page(CHAT)
            self.action_command(name)

    def _from_palette(self, line: str | None) -> None:
        """Run the chosen command, or start it in the prompt if it needs an argument."""
        if line and line.endswith(" "):
            self.chat.start_prompt(line)
            self.call_next(self.action_show_page, CHAT)
        elif line:
            self.call_next(self._run_in_the_chat, line.removeprefix("/"))

    def _load_themes(self) -> list[str]:
        """Replace Textual's themes with ours, apply the preferred one, and return any warnings."""
        loaded, warnings = themes.load_all(can_blend=not has_256_colours(self))
        wanted = self.session.settings.preferences.theme or themes.DEFAULT
        if wanted not in loaded:
            warnings.append(f"There is no theme {wanted!r}. {nearest(wanted, loaded)}")
        for theme in loaded.values():
            self.register_theme(theme)
        self.theme = wanted if wanted in loaded else themes.DEFAULT
        for name in BUILTIN_THEMES.keys() - loaded.keys():
            self.unregister_theme(name)
        return warnings

    def hang_up(self) -> None:
        """Save the chat and the unsent prompt, and exit immediately, since there is no terminal to restore.

        The engine finishes the reply and stays loaded, so that `tpuchat --continue` can attach again.
        """
        self.session.conversation.save()
        self._save_draft()
        os._exit(128 + signal.SIGHUP)

    def _on_terminate(self) -> None:
        """Keep as much as after a hangup, but restore the terminal."""
        self._save_draft()
        self.action_command("detach")

    def _save_draft(self) -> None:
        if draft := self.chat.prompt.whole_text:
            with suppress(OSError):
                paths.write_atomically(paths.draft_file(), draft.encode(errors="replace"))

    def _handle_exception(self, error: Exception) -> None:
        """Keep the exception in `crash` for the CLI to log, and stop Textual from printing its traceback."""
        self.crash = self.crash or error
        super()._handle_exception(error)
        self._exit_renderables.clear()
