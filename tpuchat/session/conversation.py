"""A chat as a tree of messages. Editing or regenerating adds a sibling, so nothing is ever overwritten."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tpuchat.errors import Failure
from tpuchat.protocol.records import Reply, Role, Turn
from tpuchat.store.history import Chat, History, Message
from tpuchat.store.schema import IN_MEMORY
from tpuchat.text import one_line

TITLE_LENGTH = 60


class Conversation:
    """One chat's messages in memory. `save` writes what has changed here, and nothing else."""

    def __init__(self, history: History, chat: Chat, on_history_error: Callable[[Failure], None] | None = None) -> None:
        """With `on_history_error`, a failed save is reported instead of raised, and the next save tries again."""
        self.chat = chat
        self._history = history
        self._on_history_error = on_history_error
        self._messages: dict[str, Message] = {}
        self._children: defaultdict[str | None, list[Message]] = defaultdict(list)
        self._replies: dict[str, Reply | None] = {}
        self._chat_before: dict[str, Chat] = {}  # The chat as it was before each new message.
        self._unsaved_messages: list[Message] = []
        for message in history.messages(chat.id):
            self._link(message)
        self._as_saved = copy.deepcopy(chat) if self._messages else None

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

    @property
    def turns(self) -> list[Turn]:
        """The shown branch as the model would read it, with the system prompt."""
        return self._turns_to(self.chat.leaf_id)

    def siblings(self, message: Message) -> list[Message]:
        """Return the messages that have the same parent as `message`, including itself, oldest first."""
        return self._children[message.parent_id]

    def turns_before(self, message: Message) -> list[Turn]:
        """Return the turns that lead to `message`. The engine leaves the empty replies among them out of a prompt."""
        return self._turns_to(message.parent_id)

    def unfinished_turns_before(self, message: Message) -> dict[int, str]:
        """Return the ids of the replies in `turns_before` that may still grow, by their index there."""
        return {
            index: earlier.id
            for index, earlier in enumerate(self._path_to(message.parent_id), start=1 if self.chat.system else 0)
            if (reply := self._replies.get(earlier.id)) and not reply.finish_reason
        }

    def reply(self, message: Message) -> Reply | None:
        """Return the record of how a message was generated, or None if it has none, as a user's message does."""
        if message.role == "assistant" and message.id not in self._replies:
            self._replies[message.id] = self.saved_reply(message)
        return self._replies.get(message.id)

    def add(self, role: Role, content: str, parent_id: str | None) -> Message:
        """Add a message and make it the end of the shown branch. The first prompt also becomes the title."""
        message = Message(role, content, parent_id)
        self._link(message)
        self._unsaved_messages.append(message)
        self._chat_before[message.id] = copy.copy(self.chat)
        self.chat.leaf_id, self.chat.updated_at = message.id, time.time()
        if role == "user" and not self.chat.title:
            self.chat.title = one_line(content, TITLE_LENGTH)
        return message

    def set_reply(self, message: Message, reply: Reply) -> None:
        """Change a reply in memory. `save` writes it only with a message that is new."""
        message.content = reply.text
        self._replies[message.id] = reply

    def saved_reply(self, message: Message) -> Reply | None:
        """Return a message's reply as it is in the history now."""
        with self._reporting_history_errors():
            return self._history.reply(message.id)
        return None

    def save_reply(self, message: Message, reply: Reply) -> None:
        """Save a reply that the engine will never save."""
        self.set_reply(message, reply)
        with self._reporting_history_errors():
            self._history.save_reply(message.id, reply)

    def add_beams(self, best: Message, reply: Reply) -> None:
        """Add the other beams of a beam search as siblings of the best one, which stays shown."""
        for number, beam in enumerate(reply.beams[1:], 2):
            # Every client that follows the search gives a beam the same id, so it is stored once.
            self._link(message := Message("assistant", "", best.parent_id, id=f"{best.id}-{number}"))
            self._unsaved_messages.append(message)
            self.set_reply(message, reply.as_beam(beam))
        self.save()

    def show(self, message: Message) -> None:
        """Switch to the branch through `message`, following the newest child from there on."""
        if all(shown is not message for shown in self.branch):
            while self._children[message.id]:
                message = self._children[message.id][-1]
            self.chat.leaf_id = message.id
            self.save()

    def withdraw(self, refused: Message) -> None:
        """Take a refused reply off the shown branch, along with its prompt if that was sent with it.

        The chat also goes back to its earlier model and settings, since the new ones may be the cause.
        """
        leaf_id = refused.parent_id
        if before := self._chat_before.get(refused.id):
            leaf_id, self.chat.model, self.chat.settings = before.leaf_id, before.model, before.settings
        if leaf_id and leaf_id == refused.parent_id and self[leaf_id].role != "assistant":
            before_prompt = self._chat_before.get(leaf_id)
            leaf_id = before_prompt.leaf_id if before_prompt else self[leaf_id].parent_id
        self.chat.leaf_id = leaf_id
        self.save()

    def save(self) -> None:
        """Write the new messages and the changes to the chat, in one transaction. An empty chat is not saved."""
        if not self._messages or (self.chat == self._as_saved and not self._unsaved_messages):
            return
        with self._reporting_history_errors():
            with self._history.writing():
                if self._as_saved and not self._history.update(self.chat, self._as_saved):
                    raise Failure("It has been deleted from the history.", "/save FILE exports it.")
                self._history.save(self.chat, self._unsaved_messages)
                for message in self._unsaved_messages:
                    if reply := self._replies.get(message.id):
                        self._history.save_reply(message.id, reply)
            self._as_saved, self._unsaved_messages = copy.deepcopy(self.chat), []

    @property
    def history_file(self) -> Path | None:
        """The database in which the engine is to save this chat's replies, if it is on the disk."""
        return None if self._history.path == IN_MEMORY else self._history.path

    def _turns_to(self, message_id: str | None) -> list[Turn]:
        system = [Turn("system", self.chat.system)] if self.chat.system else []
        return system + [self._as_turn(message) for message in self._path_to(message_id)]

    def _as_turn(self, message: Message) -> Turn:
        if not (reply := self.reply(message)):
            return Turn(message.role, message.content)
        return Turn(
            message.role, message.content, reply.reasoning, reply.continues, cut_short=reply.finish_reason != "eos"
        )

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
