"""A chat as a tree of messages. Editing or regenerating adds a sibling, so nothing is ever overwritten."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tpuchat.errors import Failure
from tpuchat.protocol.records import Reply, Role, Turn
from tpuchat.store.history import Chat, History, Message
from tpuchat.text import one_line

TITLE_LENGTH = 60


class Conversation:
    """One chat's messages in memory. Changes reach the history when `save` is called."""

    def __init__(self, history: History, chat: Chat, on_history_error: Callable[[Failure], None] | None = None) -> None:
        """With `on_history_error`, a failed save is reported instead of raised, and the next save tries again."""
        self.chat = chat
        self._history = history
        self._on_history_error = on_history_error
        self._messages: dict[str, Message] = {}
        self._children: defaultdict[str | None, list[Message]] = defaultdict(list)
        self._replies: dict[str, Reply | None] = {}
        self._previous_leaf: dict[str, str | None] = {}  # The leaf that was shown before each new message.
        self._deleted = False
        self._unsaved_messages: list[Message] = []
        self._unsaved_replies: dict[str, Reply] = {}
        for message in history.messages(chat.id):
            self._link(message)

    def __getitem__(self, message_id: str) -> Message:
        return self._messages[message_id]

    def __contains__(self, message_id: str) -> bool:
        return message_id in self._messages

    @property
    def messages(self) -> list[Message]:
        """The messages of every branch, oldest first."""
        return list(self._messages.values())

    @property
    def branch(self) -> list[Message]:
        """The messages that are shown: the path from the root to `chat.leaf_id`."""
        return self._path_to(self.chat.leaf_id)

    def siblings(self, message: Message) -> list[Message]:
        """Return the messages that have the same parent as `message`, including itself, oldest first."""
        return self._children[message.parent_id]

    def turns_before(self, message: Message) -> list[Turn]:
        """Return the turns that the model is given to write `message`. Empty replies are left out."""
        system = [Turn("system", self.chat.system)] if self.chat.system else []
        turns = [Turn(earlier.role, earlier.content) for earlier in self._path_to(message.parent_id)]
        return system + [turn for turn in turns if turn.content or turn.role != "assistant"]

    def reply(self, message: Message) -> Reply | None:
        """Return the record of how a message was generated, or None for user messages and imported ones."""
        if message.role == "assistant" and message.id not in self._replies:
            with self._reporting_history_errors():
                self._replies[message.id] = self._history.reply(message.id)
        return self._replies.get(message.id)

    def add(self, role: Role, content: str, parent_id: str | None) -> Message:
        """Add a message and make it the end of the shown branch. The first prompt also becomes the title."""
        message = Message(role, content, parent_id)
        self._link(message)
        self._unsaved_messages.append(message)
        self._previous_leaf[message.id] = self.chat.leaf_id
        self.chat.leaf_id, self.chat.updated_at = message.id, time.time()
        if role == "user" and not self.chat.title:
            self.chat.title = one_line(content, TITLE_LENGTH)
        return message

    def set_reply(self, message: Message, reply: Reply) -> None:
        message.content = reply.text
        self._replies[message.id] = self._unsaved_replies[message.id] = reply

    def add_beams(self, best: Message, reply: Reply) -> None:
        """Add the other beams of a beam search as siblings of the best one, which stays shown."""
        leaf_id = self.chat.leaf_id
        for beam in reply.beams[1:]:
            self.set_reply(self.add("assistant", "", best.parent_id), reply.as_beam(beam))
        self.chat.leaf_id = leaf_id
        self.save()

    def show(self, message: Message) -> None:
        """Switch to the branch through `message`, following the newest child from there on."""
        if all(shown is not message for shown in self.branch):
            while self._children[message.id]:
                message = self._children[message.id][-1]
            self.chat.leaf_id = message.id
            self.save()

    def withdraw(self, refused: Message) -> None:
        """Take a refused reply off the shown branch, along with its prompt if that was sent with it."""
        leaf_id = self._previous_leaf[refused.id]
        if leaf_id and leaf_id == refused.parent_id:
            leaf_id = self._previous_leaf.get(leaf_id, self[leaf_id].parent_id)
        self.chat.leaf_id = leaf_id
        self.save()

    def mark_deleted(self) -> None:
        """Stop saving, so that a reply that ends after the chat was deleted does not bring it back."""
        self._deleted = True

    def save(self) -> None:
        """Write the chat, and its new messages and replies, in one transaction. An empty chat is not saved."""
        if self._messages and not self._deleted:
            with self._reporting_history_errors():
                with self._history.writing():
                    self._history.save(self.chat, self._unsaved_messages)
                    for message_id, reply in self._unsaved_replies.items():
                        self._history.save_reply(message_id, reply)
                self._unsaved_messages, self._unsaved_replies = [], {}

    def _link(self, message: Message) -> None:
        self._messages[message.id] = message
        self._children[message.parent_id].append(message)

    def _path_to(self, message_id: str | None) -> list[Message]:
        path = []
        while message := self._messages.get(message_id or ""):
            path.append(message)
            message_id = message.parent_id
        return path[::-1]

    @contextmanager
    def _reporting_history_errors(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            if self._on_history_error is None:
                raise
            self._on_history_error(failure)
