"""The scrolling list of messages on the chat screen."""

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widget import Widget

from tpuchat.session.session import Session
from tpuchat.store.history import Message
from tpuchat.tui import markdown
from tpuchat.tui.widgets.message import MessageView, Note
from tpuchat.tui.widgets.startup import Startup
from tpuchat.tui.widgets.welcome import Suggestions, Title

WINDOW = 20  # How many messages are mounted at once, however long the chat is.
_MAX_NOTES = 20
SELECTION_HINTS = "←→ branch · c copy · s save · e edit · r regenerate · t tokens · Esc back"


class Transcript(VerticalScroll):
    """Shows a window of the current branch. When focused, it has a cursor that stops at each message and code block."""

    BINDINGS = [
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("left", "sibling(-1)"),
        Binding("right", "sibling(1)"),
        Binding("space,enter", "app.command('fold')"),
        Binding("c", "app.command('copy')"),
        Binding("s", "app.command('write')"),
        Binding("e", "app.command('edit')"),
        Binding("r", "app.command('regen')"),
        Binding("g", "app.command('continue')"),
        Binding("t", "app.command('tokens')"),
    ]
    FOCUS_ON_CLICK = False

    def __init__(self, session: Session, suggestions: Suggestions) -> None:
        super().__init__()
        self.selected: Message | None = None
        self.startup = Startup(session)
        self._block: int | None = None  # The index of the selected code block within that message.
        self._session = session
        self._views: dict[str, MessageView] = {}
        self._title, self._suggestions = Title(session), suggestions
        self._chat_id = session.conversation.chat.id
        self._last: str | None = None  # The id of the window's last message, or None while the window follows the end.

    @property
    def selected_code(self) -> str | None:
        if self.selected is None or self._block is None:
            return None
        return markdown.code_blocks(self.selected.content)[self._block]

    def compose(self) -> ComposeResult:
        yield from (self._title, self.startup, self._suggestions)

    def on_mount(self) -> None:
        self.sync()
        self.show_startup_last()
        self.anchor()

    def view_of(self, message: Message) -> MessageView | None:
        return self._views.get(message.id)

    def sync(self) -> None:
        """Update the mounted widgets to match the messages that are in the window."""
        conversation = self._session.conversation
        if conversation.chat.id != self._chat_id:
            self._chat_id, self._last, self.selected = conversation.chat.id, None, None
            self._clear_notes()
        branch = conversation.branch
        end = next((index + 1 for index, message in enumerate(branch) if message.id == self._last), len(branch))
        self._title.display = self._suggestions.display = not branch
        if not branch:
            self._suggestions.redraw()
        window = branch[max(0, end - WINDOW) : end]
        for message_id in self._views.keys() - {message.id for message in window}:
            self._views.pop(message_id).remove()
        following: Widget | None = None
        for index, message in reversed(list(enumerate(window))):
            if view := self._views.get(message.id):
                view.redraw()
            else:
                previous_reply = conversation.reply(window[index - 2]) if index > 1 else None
                already_shown = set(previous_reply.notices if previous_reply else ())
                view = self._views[message.id] = MessageView(self._session, message, already_shown)
                self.mount(view, before=following)
            following = view

    def add_note(self, note: Note, last: bool = False) -> None:
        """Add a note. Unless `last` is set, it goes above a prompt that is still waiting, to keep the reply last."""
        for old in self._notes[: 1 - _MAX_NOTES]:
            old.remove()
        self.mount(note, before=None if last else self._waiting_prompt())

    def dismiss_problems(self) -> None:
        for note in self._notes:
            if note.level != "notice":
                note.remove()

    def show_startup_last(self) -> None:
        """Move the line about the engine's start to the end of the chat, where the user is looking."""
        if waiting := self._waiting_prompt():
            self.move_child(self.startup, before=waiting)
        elif self._views:
            self.move_child(self.startup, after=len(self.children) - 1)

    def follow(self) -> None:
        """Jump to the end of the chat, and keep scrolling as it grows."""
        if self._last:
            self._last = None
            self.sync()
        self.anchor()

    def page(self, direction: int) -> None:
        """Scroll a page up (-1) or down (1). At the edge of the window, slide the window instead."""
        if direction < 0 and not self.max_scroll_y:
            return
        at_edge = self.scroll_y <= 0 if direction < 0 else self.scroll_y >= self.max_scroll_y
        if not (at_edge and self._slide(direction)):
            (self.scroll_page_up if direction < 0 else self.scroll_page_down)(animate=False)

    def select(self, message: Message | None, block: int | None = None) -> None:
        """Put the cursor on a message or on one of its code blocks, and scroll to it. None removes the cursor."""
        if self.selected and (old := self.view_of(self.selected)):
            old.set_cursor("", None)
        self.selected, self._block = message, block
        if message is None:
            return
        if message.id not in self._views:
            branch = self._session.conversation.branch
            self._end_window_at(branch.index(message) + WINDOW // 2)
        view = self._views[message.id]
        blocks = len(markdown.code_blocks(message.content))
        view.set_cursor("selected" if block is None else f"code block {block + 1} of {blocks}", block)
        self.release_anchor()
        self.call_after_refresh(lambda: self.scroll_to_region(view.cursor_region(), animate=False))

    def show_match(self, message: Message) -> None:
        """Scroll to a message that a search found, and mark it. It is not selected, so typing goes to the prompt."""
        self.select(message)
        self.selected = None
        self._views[message.id].set_cursor("found", None)

    def on_focus(self) -> None:
        if self.selected is None and (branch := self._session.conversation.branch):
            self.select(branch[-1])

    def on_message_view_picked(self, event: MessageView.Picked) -> None:
        if event.message not in self._session.conversation.branch:  # An earlier click has already stepped away.
            return
        if event.by:
            shown = self._session.tree.step_sibling(event.message, event.by)
            self.select(shown if self.has_focus else None)
        else:
            self.select(event.message)
            self.focus(scroll_visible=False)

    def on_mouse_scroll_up(self, _: events.MouseScrollUp) -> None:
        if self.scroll_y <= 0:
            self._slide(-1)

    def on_mouse_scroll_down(self, _: events.MouseScrollDown) -> None:
        if self.scroll_y >= self.max_scroll_y:
            self._slide(1)

    def action_move(self, by: int) -> None:
        branch = self._session.conversation.branch
        if self.selected not in branch:
            return
        index = branch.index(self.selected)
        stops: list[tuple[Message, int | None]] = []  # Where the cursor can be in this message and its neighbours.
        for message in branch[max(index - 1, 0) : index + 2]:
            blocks = len(markdown.code_blocks(message.content)) if message.role == "assistant" else 0
            stops += [(message, block) for block in (None, *range(blocks))]
        target = stops.index((self.selected, self._block)) + by
        if 0 <= target < len(stops):
            self.select(*stops[target])

    def action_sibling(self, by: int) -> None:
        if self.selected:
            self.select(self._session.tree.step_sibling(self.selected, by))

    def _slide(self, direction: int) -> bool:
        """Move the window by half its length. Return False if it is already at that end of the chat."""
        branch = self._session.conversation.branch
        mounted = [index for index, message in enumerate(branch) if message.id in self._views]
        if not mounted or (mounted[0] == 0 if direction < 0 else mounted[-1] == len(branch) - 1):
            return False
        edge_view = self._views[branch[mounted[0] if direction < 0 else mounted[-1]].id]
        self.release_anchor()
        self._end_window_at(mounted[-1] + direction * WINDOW // 2)
        self.call_after_refresh(self.scroll_to_widget, edge_view, animate=False, center=True)
        return True

    def _end_window_at(self, index: int) -> None:
        branch = self._session.conversation.branch
        index = max(index, WINDOW - 1)
        self._last = branch[index].id if index < len(branch) - 1 else None
        self._clear_notes()
        self.sync()

    @property
    def _notes(self) -> list[Note]:
        return [child for child in self.children if isinstance(child, Note)]

    def _waiting_prompt(self) -> MessageView | None:
        """Return the view of the prompt whose reply has no token yet, if there is one."""
        pending = self._session.replies.current
        return self._views.get(pending.message.parent_id or "") if pending and not pending.reply.token_ids else None

    def _clear_notes(self) -> None:
        """Remove what stands between the messages, since other messages are about to take their place."""
        self.remove_children(Note)
        self.move_child(self.startup, after=self._title)
