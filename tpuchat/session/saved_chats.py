"""Opens, renames and deletes saved chats, and keeps the open one usable when saving fails."""

from collections.abc import Callable
from contextlib import closing

from tpuchat.config import chat_settings
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol import messages as m
from tpuchat.session.conversation import Conversation
from tpuchat.session.cut_off import OpenChatMarker, cut_off_chat
from tpuchat.session.engine_controller import EngineController
from tpuchat.session.replies import PendingReply, ReplyQueue
from tpuchat.store.history import Chat, History
from tpuchat.store.schema import IN_MEMORY

_RESUMED_MESSAGES = 4  # How far from the end of a chat to look for unfinished replies.


class SavedChats:
    """Owns the history database and `current`, the conversation that is open."""

    def __init__(
        self,
        replies: ReplyQueue,
        *,
        controller: EngineController,
        saves: bool,
        on_branch_changed: Callable[[], None],
        on_notice: Callable[[str], None],
    ) -> None:
        self._replies = replies
        self._controller = controller
        self._saves = saves
        self._on_branch_changed = on_branch_changed
        self._on_notice = on_notice
        self._notices_shown: set[str] = set()
        self._startup_error: Failure | None = None
        self._marker: OpenChatMarker | None = None
        try:
            self.history = History() if saves else History(IN_MEMORY)
        except Failure as failure:  # The user can still chat, though nothing is saved.
            self.history, self._startup_error = History(IN_MEMORY), failure
        self.current = self._load(self._empty_chat())

    def report_startup_error(self) -> None:
        """Report an error that the history raised before there was a front end to show it."""
        if self._startup_error:
            self._on_history_error(self._startup_error)

    def new(self) -> None:
        """Open an empty chat."""
        self.open(self._empty_chat())

    def mark_open_chat(self) -> OpenChatMarker:
        """From now on, record which chat is open. Unless the marker's `quit` is called, that chat counts as cut off."""
        self._marker = OpenChatMarker(self.current.chat.id)
        return self._marker

    def continue_latest(self, prefer_cut_off: bool = False) -> None:
        """Open the most recently used chat, with its model and settings, except for those given in this run.

        With `prefer_cut_off`, a chat whose app was hung up on, killed or detached comes before any that is newer.
        """
        if not self._saves:
            self._copy_latest_saved_chat()
        cut_off = cut_off_chat(self.history) if prefer_cut_off else None
        if not (latest := cut_off or self.history.latest_chat()):
            raise self._startup_error or BadInput("There is no saved chat to continue.", "Leave out --continue.")
        self._controller.continue_with(latest)
        self.current = self._load(latest)
        latest.system = self._controller.settings.chosen.get("system", latest.system)
        self.open(latest)

    def open(self, chat: Chat, message_id: str | None = None) -> None:
        """Make `chat` the current one. With `message_id`, show the branch that contains that message."""
        if chat.id != self.current.chat.id or (message_id and message_id not in self.current):
            self._replies.cancel_or_unfollow()
            self.current = self._load(chat)
            self._controller.switch_to(chat)
            if self._marker:
                self._marker.move_to(chat.id)
        if message_id and message_id in self.current:
            self.current.show(self.current[message_id])
        self._resume_replies()
        self._on_branch_changed()

    def rename(self, chat_id: str, title: str) -> None:
        self.history.rename(chat_id, title)
        if chat_id == self.current.chat.id:
            self.current.chat.title = title

    def delete(self, chat_id: str) -> None:
        """Delete a chat. If it is the current one, open an empty chat in its place."""
        if chat_id == self.current.chat.id:
            self.new()
        self.history.delete(chat_id)

    def record_settings(self) -> None:
        """Make the current model and settings the open chat's own. They are written with its next save."""
        chat, settings = self.current.chat, self._controller.settings
        chat.model, chat.settings = settings.engine.model or "", chat_settings.to_remember(settings)

    def recent(self, limit: int) -> list[Chat]:
        """Return the most recently used chats that have a message, or none if the history cannot be read."""
        try:
            return [chat for chat in self.history.chats(limit) if chat.leaf_id]
        except Failure as failure:
            self._startup_error = failure
            return []

    def recent_prompts(self) -> list[str]:
        """Return the user's recent messages, oldest first, or none if the history cannot be read."""
        try:
            return self.history.recent_prompts()
        except Failure as failure:
            self._startup_error = failure
            return []

    def _copy_latest_saved_chat(self) -> None:
        with closing(History()) as saved:
            if chat := saved.latest_chat():
                self.history.save(chat, messages := saved.messages(chat.id))
                for message in messages:
                    if reply := saved.reply(message.id):
                        self.history.save_reply(message.id, reply)

    def _empty_chat(self) -> Chat:
        return Chat(system=self._controller.settings.preferences.system)

    def _load(self, chat: Chat) -> Conversation:
        return Conversation(self.history, chat, self._on_history_error)

    def _resume_replies(self) -> None:
        """Catch up with replies that the engine kept generating while this chat was closed."""
        conversation = self.current
        for message in conversation.branch[-_RESUMED_MESSAGES:]:
            reply = conversation.reply(message)
            if reply and not reply.finish_reason and message not in self._replies:
                self._replies.add(PendingReply(conversation, message, m.Follow(message.id), reply))
            elif reply and reply.beams and conversation.siblings(message)[-1] is message:
                # This beam search finished with no client attached, so its other beams are not in the tree yet.
                conversation.add_beams(message, reply)

    def _on_history_error(self, failure: Failure) -> None:
        notice = f"This chat is not being saved. {failure.problem.cause} {failure.problem.fix}"
        if notice not in self._notices_shown:
            self._notices_shown.add(notice)
            self._on_notice(notice)
