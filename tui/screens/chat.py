"""The main screen: the transcript, the prompt, the side panel and the status line."""

import time

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import Screen
from textual.widgets import Static

from tpuchat import logs
from tpuchat.errors import Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session.session import Observer, Session
from tpuchat.session.wording import describe_compile
from tpuchat.store.history import Message
from tpuchat.tui import commands
from tpuchat.tui.paint import MUTED, plain, short_model, stack
from tpuchat.tui.widgets.message import Note
from tpuchat.tui.widgets.panel import Panel
from tpuchat.tui.widgets.prompt import Prompt
from tpuchat.tui.widgets.status import StatusLine
from tpuchat.tui.widgets.tabs import CHAT, TabStrip
from tpuchat.tui.widgets.transcript import SELECTION_HINTS, Transcript

WIDE = 120  # The side panel is shown from this many columns.
_FRAME_SECONDS = 0.16  # Redraw only this often, because the app's CPU time slows a model that runs on the CPU.
_HINTS = "Enter sends · Ctrl+J new line · Tab selects · F2 chips · F1 help"
_MAX_COMPLETIONS = 6


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Prompt"
    BINDINGS = [
        Binding("escape", "escape", priority=True),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("tab,shift+tab", "tab", priority=True),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("end", "end", priority=True),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.transcript = Transcript(session)
        self.prompt = Prompt(session.chats.recent_prompts(), self.submit)
        self.editing: Message | None = None
        self.wants_panel = True
        self._panel = Panel(session)
        self._side = VerticalScroll(self._panel, id="side", can_focus=False)
        self._banner = Static(id="banner", classes="hidden")
        self._completions = Static(id="completions", classes="hidden")
        self._dirty: Message | None = None
        self._next_frame = self._next_status_redraw = 0.0

    def compose(self) -> ComposeResult:
        yield TabStrip(CHAT)
        with Horizontal():
            with Vertical():
                yield from (self.transcript, self._banner, self._completions, self.prompt)
            yield self._side
        yield StatusLine(self.session)

    def on_mount(self) -> None:
        self.session.observer = _ScreenObserver(self)
        self.show_hints()
        self.set_interval(_FRAME_SECONDS, self._draw_frame)

    def on_resize(self) -> None:
        self._side.display = self.wants_panel and self.has_room_for_panel

    @property
    def has_room_for_panel(self) -> bool:
        return self.app.size.width >= WIDE

    def show_note(self, text: str) -> None:
        self.transcript.add_note(Note(text))

    def show_error(self, problem: Problem) -> None:
        self.transcript.add_note(Note(str(problem), "✗", "$text-error"), last=True)
        self.transcript.follow()

    def back_to_prompt(self) -> None:
        self.transcript.select(None)
        self.transcript.follow()
        self.prompt.focus()

    def show_hints(self) -> None:
        self.prompt.border_title = "Editing: Enter adds a branch, Esc cancels" if self.editing else None
        hints = SELECTION_HINTS if self.transcript.has_focus else "Esc stops" if self.session.replies else _HINTS
        self.prompt.border_subtitle = plain(hints)

    def show_engine(self) -> None:
        """Show or hide the banner that reports a stopped or frozen engine, or files that have changed."""
        engine = self.session.engine
        trouble = str(engine.problem or engine.trouble)
        self._banner.set_class(not (trouble or engine.changed_files), "hidden")
        self._banner.set_class(not trouble, "warning")
        if trouble:
            blocked = self.session.client.needs_force
            restart_hint = "Ctrl+R ends that engine and starts yours" if blocked else "Ctrl+R restarts the engine"
            keys = plain(f"{restart_hint} · F3 models · F8 doctor · F9 log", "bold")
            self._banner.update(stack([plain(f"✗ {trouble}", "$text-error"), keys]))
        elif engine.changed_files:
            names = " and ".join(map(short_model, engine.changed_files))
            keys = plain("Ctrl+L loads them now. Otherwise your next message does.", "bold")
            self._banner.update(stack([plain(f"! The files of {names} have changed.", "$text-warning"), keys]))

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
        if started >= self._next_status_redraw:
            self._next_status_redraw = started + 3 * _FRAME_SECONDS
            if self._side.display:
                self._panel.redraw()
        self._next_frame = started + 5 * (time.monotonic() - started)

    def on_descendant_focus(self, _: events.DescendantFocus) -> None:
        if self.prompt.has_focus and self.transcript.selected:
            self.transcript.select(None)
        self.show_hints()

    def on_text_area_changed(self) -> None:
        found = commands.completions(self.prompt.text, self.app)[:_MAX_COMPLETIONS]
        self._completions.set_class(not found, "hidden")
        if found:
            width = max(len(text) for text, _ in found) + 2
            self._completions.update(
                stack(plain(text.ljust(width), "bold") + plain(description, MUTED) for text, description in found)
            )

    def submit(self) -> None:
        """Handle Enter: run the prompt as a command, finish an edit, or send it as a message."""
        text = self.prompt.whole_text
        try:
            self.prompt.check_labels()
            if commands.is_command(self.prompt.text) and not self.editing:
                command, argument = commands.parse(text)
                self.prompt.stash()
                self.app.call_next(self.app.action_command, command.name, argument)  # type: ignore[attr-defined]
                return
            if self.editing:
                self.session.edit(self.editing, text)
            else:
                escaped_slash = self.prompt.text.startswith("//") and "\n" not in text
                self.session.send(text[1:] if escaped_slash else text)
        except Failure as failure:
            self.show_error(failure.problem)
            return
        self.editing = None
        self.prompt.stash()
        self.transcript.follow()
        self.show_hints()

    def action_escape(self) -> None:
        if self.transcript.has_focus:
            self.back_to_prompt()
        elif self.editing:
            self.editing = None
            self.prompt.stash()
        else:
            self.session.replies.cancel()
        self.show_hints()

    def action_interrupt(self) -> None:
        if self.session.replies:
            self.session.replies.cancel()
        elif self.prompt.text:
            self.prompt.stash()
        else:
            self.notify("Ctrl+D quits. /detach leaves the engine running.")

    def action_tab(self) -> None:
        if self.transcript.has_focus:
            self.back_to_prompt()
        elif found := commands.completions(self.prompt.text, self.app):
            self.prompt.put(f"{found[0][0]} ")
        elif self.session.conversation.branch:
            self.transcript.focus()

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
        self._screen.show_engine()
        if isinstance(event, m.Compiled) and event.compile.unexpected:
            self._screen.transcript.add_note(Note(describe_compile(event.compile), "!", "$text-warning"))
        elif isinstance(event, m.Compiled) and event.compile.rank == 0 and not self._is_in_background():
            self._screen.show_note(describe_compile(event.compile))

    def _is_in_background(self) -> bool:
        """Whether nobody is waiting for the engine. Its compiles then show in the panel, and not among the messages."""
        engine = self._screen.session.engine
        return engine.loaded is not None and engine.progress.phase is m.Phase.IDLE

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
        if refusal and not reply.token_ids and refusal != screen.session.engine.problem:
            screen.show_error(refusal)  # Otherwise the reply's own notices say why, or the banner does.
        if refusal and not screen.prompt.text and (text := screen.session.tree.withdrawn_text(message)):
            screen.prompt.put(text)

    def failed(self, error: Exception) -> None:
        self._screen.show_error(logs.client_problem(error))

    def notice(self, text: str) -> None:
        self._screen.show_note(text)
