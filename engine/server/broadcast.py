"""Sends the engine's state to its clients, and replays it to those that attach later."""

from collections import deque
from collections.abc import Callable

from tpuchat.client.engine_state import EngineState
from tpuchat.engine.server.connection import ClientConnection
from tpuchat.protocol import messages as m

NOTICES_KEPT = 20


class Broadcast:
    """Holds the attached clients, and the same picture of the engine that each of them builds from the events."""

    def __init__(self) -> None:
        self.clients: set[ClientConnection] = set()
        self.state = EngineState()
        self._notices: deque[m.Notice] = deque(maxlen=NOTICES_KEPT)
        self._pids: list[int] = []

    def publish(self, event: m.StateEvent) -> None:
        """Update the state, and send the event to every client."""
        if isinstance(event, m.Restarted):
            self._notices.clear()
        elif isinstance(event, m.Notice) and event not in self._notices:
            self._notices.append(event)
        elif isinstance(event, m.Ready):
            self._pids = event.pids
            self._forget_notices(lambda notice: notice.until_ready)
        self.state.apply(event)
        self.send_transient(event)

    def send_transient(self, event: m.StateEvent) -> None:
        """Send an event to the clients that are attached now, without keeping it for later ones."""
        for client in self.clients:
            if not (isinstance(event, m.Readings) and client.is_behind):
                client.send(event)

    def forget_adapter_notices(self) -> None:
        self._forget_notices(lambda notice: notice.about_adapter)

    def replay_to(self, client: ClientConnection) -> None:
        state = self.state
        events: list[m.StateEvent | None] = [
            *self._notices,
            state.placed,
            *map(m.Compiled, state.compiles),
            state.compiling,
            state.warm_up,
            state.progress,
            m.Readings(state.ranks),
            m.Ready(state.loaded, self._pids) if state.loaded else None,
            m.FilesChanged(state.changed_files) if state.changed_files else None,
        ]
        for event in filter(None, events):
            client.send(event)

    def _forget_notices(self, is_outdated: Callable[[m.Notice], bool]) -> None:
        self._notices = deque((notice for notice in self._notices if not is_outdated(notice)), NOTICES_KEPT)
