"""The object that every front end drives. It connects the parts of this package to each other and to an observer."""

from tpuchat.client.engine_client import EngineClient
from tpuchat.client.engine_state import EngineState
from tpuchat.config.settings import Settings, Values
from tpuchat.protocol import messages as m
from tpuchat.session.conversation import Conversation
from tpuchat.session.downloads import Downloads
from tpuchat.session.engine_controller import EngineController
from tpuchat.session.model_names import ModelNames
from tpuchat.session.observer import Observer
from tpuchat.session.replies import PendingReply, ReplyQueue
from tpuchat.session.saved_chats import SavedChats
from tpuchat.session.tree_editor import TreeEditor
from tpuchat.store.history import History, Message

__all__ = ["Observer", "Session"]


class Session:
    """One user's chat with one engine, with no UI.

    The everyday calls are methods here. The rest are on `controller` (the settings and restarts), `chats` (the saved
    chats), `tree` (the open chat's messages), `replies` (the replies in progress), `downloads` and `names`.
    """

    def __init__(self, settings: Settings, observer: Observer, keep_warm: bool = True, saves: bool = True) -> None:
        """With `keep_warm`, the engine stays loaded for `keep_warm_minutes` if this process is killed.

        Without `saves`, chats are kept only in memory.
        """
        self.observer = observer  # A front end may replace it at any time.
        self.client = EngineClient(self._on_event)
        self.replies = ReplyQueue(self.client, self._on_reply_end)
        self.downloads = Downloads(self._on_notice)
        self.names = ModelNames(lambda: self.history.models())
        self.controller = EngineController(
            settings,
            self.client,
            self.replies,
            keep_warm=keep_warm,
            on_notice=self._on_notice,
            on_change=self._on_settings_changed,
        )
        self.chats = SavedChats(
            self.replies,
            controller=self.controller,
            saves=saves,
            on_branch_changed=self._on_branch_changed,
            on_notice=self._on_notice,
        )
        self.tree = TreeEditor(
            self.chats,
            self.client,
            self.replies,
            get_settings=lambda: self.settings,
            on_branch_changed=self._on_branch_changed,
        )

    @property
    def settings(self) -> Settings:
        return self.controller.settings

    @property
    def engine(self) -> EngineState:
        return self.client.state

    @property
    def conversation(self) -> Conversation:
        return self.chats.current

    @property
    def history(self) -> History:
        return self.chats.history

    @property
    def is_in_completion_mode(self) -> bool:
        """Whether messages are continued as plain text, because `raw` is set or the model has no chat template."""
        loaded = self.engine.loaded
        lacks_template = loaded is not None and not (loaded.has_chat_template or self.settings.templating.chat_template)
        return self.settings.preferences.raw or lacks_template

    async def start(self) -> None:
        """Start an engine or attach to the running one. Messages can be sent before the model has loaded."""
        self.chats.report_startup_error()
        await self.controller.start(self.conversation.chat.model)

    async def close(self, keep: bool) -> None:
        """Save the chat and disconnect. With `keep`, the engine stays running and finishes this client's replies."""
        if not keep:
            self.replies.cancel_or_unfollow()
        self.replies.drop_unsent()
        self.conversation.save()
        await self.downloads.cancel(*self.downloads.progress)
        await self.client.close(keep)
        self.history.close()

    async def change(self, values: Values) -> None:
        await self.controller.change(values)

    def send(self, text: str) -> Message:
        return self.tree.send(text)

    def regenerate(self, message: Message | None = None) -> Message:
        return self.tree.regenerate(message)

    def edit(self, message: Message, text: str) -> None:
        self.tree.edit(message, text)

    def extend(self, message: Message | None = None) -> Message:
        return self.tree.extend(message)

    def _on_event(self, event: m.StateEvent | m.ReplyEvent | None) -> None:
        """Handle an event in the client's background task, where only the observer could show an exception."""
        try:
            self._handle(event)
        except Exception as error:
            self.observer.failed(error)

    def _handle(self, event: m.StateEvent | m.ReplyEvent | None) -> None:
        if isinstance(event, m.ReplyEvent):
            if pending := self.replies.handle(event):
                self.observer.reply_grew(pending.message, pending.reply)
            return
        if isinstance(event, m.Notice) and event.routine:
            self.observer.routine_notice(event.text)
        elif isinstance(event, m.Notice):
            self.observer.notice(event.text)
        elif isinstance(event, m.Ready):
            self.controller.record_loaded(event.loaded)
            if (pending := self.replies.current) and isinstance(pending.command, m.Generate):
                self._on_settings_changed({})  # The message was sent before the engine's defaults were known.
        elif event is None and not (self.client.is_attached or self.client.leave_response):
            self.replies.connection_lost(self.engine.problem)
        self.observer.engine_changed(event)

    def _on_reply_end(self, pending: PendingReply) -> None:
        self.tree.finish_reply(pending, pending.refusal)
        self.observer.reply_ended(pending.message, pending.reply, pending.refusal)

    def _on_settings_changed(self, values: Values) -> None:
        if "system" in values:
            self.conversation.chat.system = self.settings.preferences.system
        self.chats.record_settings()
        self.conversation.save()

    def _on_branch_changed(self) -> None:
        self.observer.branch_changed()

    def _on_notice(self, text: str) -> None:
        self.observer.notice(text)
