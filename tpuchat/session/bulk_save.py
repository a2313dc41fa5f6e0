"""Saves many new chats, all or none, in transactions so short that other writers are not kept waiting."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from tpuchat.errors import Failure
from tpuchat.protocol.records import Reply
from tpuchat.store.history import Chat, History, Message
from tpuchat.text import one_line, plural

TRANSACTION_SECONDS = 0.25
PAUSE_SECONDS = 0.12  # A writer that waits in SQLite's busy handler tries again at least every 0.1 s.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class NewChat(Struct):
    """A chat that is not saved yet."""

    chat: Chat
    messages: list[tuple[Message, Reply | None]] = []  # Parents come first.


def save_all(history: History, chats: list[NewChat], on_progress: Callable[[str], None]) -> None:
    """Save the chats, or else remove what was saved and raise. Call this from the main thread.

    `on_progress` is given a line of text between transactions. A signal to stop raises KeyboardInterrupt.
    """
    _make_ids_unique(history, chats)
    begun: list[NewChat] = []
    with _stop_signals_held() as stops:
        try:
            for percent in _paced(history, _saving(history, chats, begun), _steps(chats)):
                if stops:
                    break
                on_progress(f"Importing {plural(len(chats), 'chat')}, {percent}%")
            if stops:
                raise KeyboardInterrupt
        except BaseException:
            if begun:
                _remove(history, begun, on_progress)
            raise


def _make_ids_unique(history: History, chats: list[NewChat]) -> None:
    """Replace ids that are taken. They are short enough to collide in a large import, which would merge two chats."""
    taken = {chat.id for chat in history.chats()}
    for new in chats:
        while new.chat.id in taken:
            new.chat.id = Chat().id
        taken.add(new.chat.id)


def _steps(chats: list[NewChat]) -> int:
    return sum(1 + len(new.messages) for new in chats)


def _saving(history: History, chats: list[NewChat], begun: list[NewChat]) -> Iterator[None]:
    """Save one chat or message at each step, and record in `begun` what may have reached the history."""
    for new in chats:
        begun.append(part := NewChat(new.chat))
        history.save(new.chat)
        yield
        for message, reply in new.messages:
            part.messages.append((message, reply))
            history.save(new.chat, [message])
            if reply:
                history.save_reply(message.id, reply)
            yield


def _removing(history: History, chats: list[NewChat]) -> Iterator[None]:
    """Delete one message or emptied chat at each step. Deleting a whole chat takes as long as saving it did."""
    for new in chats:
        for message, _ in reversed(new.messages):
            history.delete_message(message.id)
            yield
        history.delete(new.chat.id)
        yield


def _remove(history: History, chats: list[NewChat], on_progress: Callable[[str], None]) -> None:
    try:
        for percent in _paced(history, _removing(history, chats), _steps(chats)):
            on_progress(f"Removing what was imported, {percent}%")
    except Failure as failure:
        left = sorted({new.chat.id for new in chats} & {chat.id for chat in history.chats()})
        if left:
            remains = f"{plural(len(left), 'chat')} of it could not be removed: {one_line(', '.join(left), 240)}"
            cause = f"{failure.problem.cause} The import stopped, and {remains}."
            raise Failure(cause, f"{failure.problem.fix} `tpuchat history delete ID` removes a chat.") from failure


def _paced(history: History, steps: Iterator[None], count: int) -> Iterator[int]:
    """Take `count` steps in short transactions. Between two of them, yield the percentage done and then pause."""
    done = 0
    while True:
        with history.writing():
            deadline = time.monotonic() + TRANSACTION_SECONDS
            for _ in steps:
                done += 1
                if time.monotonic() >= deadline:
                    break
        if done == count:
            return
        yield 100 * done // count
        time.sleep(PAUSE_SECONDS)


@contextmanager
def _stop_signals_held() -> Iterator[list[int]]:
    """Collect the signals to stop in a list, so that none can cut a transaction or the removal short."""
    received: list[int] = []
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
