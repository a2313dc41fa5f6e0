"""The callbacks through which a session tells its front end what has changed."""

from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.store.history import Message


class Observer:
    """The base class of a front end, such as the app or `tpuchat ask`. Each method does nothing unless overridden."""

    def engine_changed(self, event: m.StateEvent | None) -> None:
        """The engine's state has changed. `event` is None if no event caused it, as when the engine dies."""

    def branch_changed(self) -> None:
        """The list of messages to show has changed."""

    def reply_grew(self, message: Message, reply: Reply) -> None:
        """More of a reply has arrived. `reply` holds all of it so far."""

    def reply_ended(self, message: Message, reply: Reply, refusal: Problem | None) -> None:
        """A reply has finished, was cancelled, or was refused by the engine for the reason in `refusal`."""

    def notice(self, text: str) -> None:
        """The user should see this line of information."""

    def routine_notice(self, text: str) -> None:
        """Which hardware was chosen, and why. A front end that draws `engine.placed` can leave this out."""
        self.notice(text)

    def failed(self, error: Exception) -> None:
        """Handling an event raised `error`. Unless this is overridden, it becomes the engine's problem."""
        raise error
