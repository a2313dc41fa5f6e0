"""The main screen: the transcript, the prompt, the side panel and the status line."""

import time
from typing import TYPE_CHECKING, cast

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import Screen

from tpuchat import logs
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session.session import Observer, Session
from tpuchat.session.wording import describe_compile
from tpuchat.store.history import Chat, Message
from tpuchat.tui import commands, completion
from tpuchat.tui.paint import plain
from tpuchat.tui.widgets.banner import Banner
from tpuchat.tui.widgets.completions import Completions
from tpuchat.tui.widgets.message import Note, has_link
from tpuchat.tui.widgets.panel import Panel
from tpuchat.tui.widgets.prompt import Prompt
from tpuchat.tui.widgets.status import StatusLine
from tpuchat.tui.widgets.tabs import CHAT, TabStrip
from tpuchat.tui.widgets.transcript import SELECTION_HINTS, Transcript
from tpuchat.tui.widgets.welcome import Suggestions

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

WIDE = 120  # The side panel is shown from this many columns.
_FRAME_SECONDS = 0.16  # Redraw only this often, because the app's CPU time slows a model that runs on the CPU.
_HINTS = "Enter send · Ctrl+J new line · Tab select · Ctrl+P commands · F1 help"
_SUGGESTION_HINTS = "↑↓ move · Enter choose · Esc back"


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Prompt"
    BINDINGS = [
        Binding("escape", "escape", priority=True),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("tab", "tab(1)", priority=True),
        Binding("shift+tab", "tab(-1)", priority=True),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("end", "end", priority=True),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._suggestions = Suggestions(session, self._take_suggestion)
        self.transcript = Transcript(session, self._suggestions)
        self.prompt = Prompt(session.chats.recent_prompts(), self.submit)
        self.banner = Banner(session)
        self.editing: Message | None = None
        self.wants_panel = True
        self._side = VerticalScroll(Panel(session), id="side", can_focus=False)
        self._completions = Completions(lambda typed: completion.offers(typed, self.chat_app), self.prompt.put)
        self._dirty: Message | None = None
        self._next_frame = 0.0

    @property
    def chat_app(self) -> "ChatApp":
        return cast("ChatApp", self.app)

    def compose(self) -> ComposeResult:
        yield TabStrip(CHAT)
        with Horizontal():
            with Vertical():
                yield from (self.transcript, self.banner, self._completions, self.prompt)
            yield self._side
        yield StatusLine(self.session)

    def on_mount(self) -> None:
        self.session.observer = _ScreenObserver(self)
        self.show_hints()
        self.on_resize()
        self.set_interval(_FRAME_SECONDS, self._draw_frame)

    def on_resize(self) -> None:
        self._side.display = self.wants_panel and self.has_room_for_panel

    @property
    def has_room_for_panel(self) -> bool:
        return self.app.size.width >= WIDE

    def show_note(self, text: str) -> None:
        self.transcript.add_note(Note(text))

    def show_error(self, problem: Problem) -> None:
        self.transcript.add_note(Note(str(problem), "error"), last=True)
        self.transcript.follow()

    def back_to_prompt(self) -> None:
        self.transcript.select(None)
        self.transcript.follow()
        self.set_focus(self.prompt)

    def start_prompt(self, text: str) -> None:
        """Put text in the prompt for the user to finish. Up brings back what was there."""
        self.prompt.stash()
        self.prompt.put(text)
        self.back_to_prompt()

    def show_hints(self) -> None:
        self.prompt.border_title = "Editing: Enter adds a branch, Esc cancels" if self.editing else None
        hints = "Esc stop" if self.session.replies else _HINTS
        if self.focused in (self.transcript, self._suggestions):
            hints = SELECTION_HINTS if self.focused is self.transcript else _SUGGESTION_HINTS
        self.prompt.border_subtitle = plain(hints)

    def mark_dirty(self, message: Message) -> None:
        """Have the next frame redraw this message."""
        self._dirty = message

    def _draw_frame(self) -> None:
        """Redraw what has changed. Frames are skipped as needed to keep drawing under a fifth of the time."""
        started = time.monotonic()
        if started < self._next_frame or not self.is_current:
            return
        if self._dirty and (view := self.transcript.view_of(self._dirty)):
            view.redraw()
        self._dirty = None
        self._next_frame = started + 5 * (time.monotonic() - started)

    def on_descendant_focus(self, _: events.DescendantFocus) -> None:
        if self.prompt.has_focus and self.transcript.selected:
            self.transcript.select(None)
        self.show_hints()

    def on_paste(self, event: events.Paste) -> None:
        """A paste is for the prompt, even while a message is selected."""
        event.stop()
        self.back_to_prompt()
        self.prompt.paste(event.text)

    def on_text_area_changed(self) -> None:
        self._completions.update(self.prompt.text)

    def submit(self) -> None:
        """Handle Enter: run the prompt as a command, finish an edit, or send it as a message."""
        text = self.prompt.whole_text
        try:
            self.prompt.check_labels()
            if commands.is_command(self.prompt.text) and not self.editing:
                command, argument = commands.parse(text)
                self.prompt.stash()
                self.app.call_next(self.chat_app.action_command, command.name, argument)
                return
            if self.editing:
                self.session.edit(self.editing, text)
            else:
                self.session.send(commands.unescaped(text))
        except Failure as failure:
            self.show_error(failure.problem)
            return
        self.editing = None
        self.prompt.stash()
        self.banner.bring_back()
        self.transcript.follow()
        self.show_hints()

    def _take_suggestion(self, choice: Chat | str) -> None:
        async def resume(chat: Chat) -> None:
            self.session.chats.open(chat)
            self.back_to_prompt()

        if isinstance(choice, str):
            self.start_prompt(choice)
        else:
            self.chat_app.run_in_background(lambda: resume(choice))

    def action_escape(self) -> None:
        """Leave the selection or the edit, or else stop the reply, or else dismiss the errors."""
        if self.focused is not self.prompt:
            self.back_to_prompt()
        elif self.editing:
            self.editing = None
            self.prompt.stash()
        elif self.session.replies:
            self.session.replies.cancel()
        else:
            self.transcript.dismiss_problems()
            self.banner.action_dismiss()
        self.show_hints()

    def action_interrupt(self) -> None:
        if self.session.replies:
            self.session.replies.cancel()
        elif self.prompt.text:
            self.prompt.stash()
        else:
            self.notify("Ctrl+Q quits. /detach leaves the engine running.")

    async def action_tab(self, by: int) -> None:
        """Complete a command, or else move the focus between the prompt and what is above it."""
        await self.prompt.catch_up()  # A priority binding runs ahead of the letters that were typed before its key.
        if self.focused is not self.prompt:
            self.back_to_prompt()
        elif completion.offers(self.prompt.text, self.chat_app) or commands.is_command(self.prompt.text):
            self._completions.complete(self.prompt.text, by)
        else:
            self.set_focus(self.transcript if self.session.conversation.branch else self._suggestions)

    def action_page(self, direction: int) -> None:
        self.transcript.page(direction)

    def action_end(self) -> None:
        self.prompt.action_cursor_line_end()
        self.back_to_prompt()


class _ScreenObserver(Observer):
    """Updates the chat screen when the session changes."""

    def __init__(self, screen: ChatScreen) -> None:
        self._screen = screen

    def engine_changed(self, event: m.StateEvent | None) -> None:
        self._screen.banner.update()
        if isinstance(event, m.Restarted):
            self._screen.transcript.show_startup_last()
        elif isinstance(event, m.Ready):
            self._screen.transcript.sync()  # The prompts to try depend on whether the model has a chat template.
        elif isinstance(event, m.Compiled) and event.compile.unexpected:
            self._screen.transcript.add_note(Note(describe_compile(event.compile), "warning"))

    def branch_changed(self) -> None:
        if self._screen.editing and self._screen.editing.id not in self._screen.session.conversation:
            self._screen.editing = None
        self._screen.transcript.sync()
        self._screen.show_hints()

    def reply_grew(self, message: Message, reply: Reply) -> None:
        self._screen.mark_dirty(message)

    def reply_ended(self, message: Message, reply: Reply, refusal: Problem | None) -> None:
        screen = self._screen
        if view := screen.transcript.view_of(message):
            view.redraw()
        screen.show_hints()
        screen.banner.update()
        if refusal and refusal != screen.session.engine.problem and (not reply.token_ids or has_link(refusal.fix)):
            screen.show_error(refusal)  # Otherwise the reply's own notices say why, or the banner does.
        if refusal and not screen.prompt.text and (text := screen.session.tree.withdrawn_text(message)):
            screen.prompt.put(text)

    def failed(self, error: Exception) -> None:
        self._screen.show_error(logs.client_problem(error))

    def notice(self, text: str) -> None:
        self._screen.show_note(text)

    def routine_notice(self, text: str) -> None:
        """The steps of the engine's start already say this."""
