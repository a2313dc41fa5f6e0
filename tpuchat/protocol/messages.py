"""The commands that clients send to the engine, and the events that the engine sends back."""

from collections.abc import Callable

from msgspec import Raw, Struct

from tpuchat.protocol.options import EngineOptions, Sampling
from tpuchat.protocol.queries import Query
from tpuchat.protocol.records import NO_START, Compile, Loaded, Problem, RankReading, Reply, Start, TokenLogprobs, Turn


class Tagged(Struct, tag=True):
    """The base of every message. The class name is encoded with it, so that the receiver can tell its type."""


class Hello(Tagged):
    """The first message in each direction. Its fields never change, so that any two versions can detect a mismatch."""

    version: str
    pid: int


class Attach(Tagged):
    """Register as a client, to receive the engine's state and all later events, and to keep the engine running."""

    keep_warm_s: float  # How long the engine stays loaded after this client has gone.


class Leave(Tagged):
    """Disconnect on purpose. The engine exits unless `keep` is set or other clients are attached."""

    keep: bool


class Shutdown(Tagged):
    """Stop the engine, even if other clients are attached."""


class Generate(Tagged):
    """Request a reply to `turns`. The engine answers with Snapshot and Token events that carry the same id."""

    id: str
    turns: list[Turn]
    sent_at: float  # When the user asked, which may be before the engine was ready.
    sampling: Sampling = Sampling()
    raw: bool = False  # Skip the chat template.
    logprobs: int | None = None  # How many alternatives to report per token. None reports no logprobs.
    start: Start = NO_START
    watermark_keys: tuple[int, ...] = ()


class Cancel(Tagged):
    id: str


class Follow(Tagged):
    """Replay a reply so far and stream the rest."""

    id: str


class Ask(Tagged):
    """Send a query. The engine responds with an Answer or a Refused that carries the same id."""

    id: str
    query: Query


class Status(Tagged):
    """The engine's state, which it sends right after its Hello."""

    options: EngineOptions
    ready: bool
    busy: bool
    clients: int
    device: str | None
    pids: list[int]


class Progress(Tagged):
    """What the engine is doing now. An empty activity means that it is idle."""

    activity: str
    done: int = 0
    total: int = 0
    in_bytes: bool = False


class Notice(Tagged):
    text: str


class Ready(Tagged):
    """The model has loaded, and the engine can generate."""

    loaded: Loaded


class Moved(Tagged):
    """The launcher has handed the socket to rank 0, so the client must connect again."""


class Compiling(Tagged):
    kind: str
    shape: str
    reason: str
    started_at: float


class Compiled(Tagged):
    compile: Compile


class WarmUp(Tagged):
    """How many of the declared shapes have been compiled."""

    done: int
    total: int


class Readings(Tagged):
    """The state of every rank. It is sent every second, so a client can also use it as a heartbeat."""

    ranks: list[RankReading]


class Snapshot(Tagged):
    """The whole reply so far. It is sent at the start, in answer to Follow, and at the end with a finish reason."""

    id: str
    reply: Reply


class Token(Tagged):
    """One generated token, with the text that it adds to the reply and to the reasoning."""

    id: str
    token_id: int
    text: str
    reasoning: str
    seconds: float
    logprobs: TokenLogprobs | None = None

    def add_to(self, reply: Reply) -> None:
        reply.token_ids.append(self.token_id)
        reply.token_seconds.append(self.seconds)
        reply.text += self.text
        reply.reasoning += self.reasoning
        if self.logprobs:
            reply.logprobs.append(self.logprobs)


class Answer(Tagged):
    id: str
    value: Raw  # The client decodes it as the type that its query expects.


class Refused(Tagged):
    """One request has failed. The engine keeps running."""

    id: str
    problem: Problem


Command = Hello | Attach | Leave | Shutdown | Generate | Cancel | Follow | Ask
ReplyEvent = Snapshot | Token | Refused
StateEvent = Progress | Notice | Ready | Compiling | Compiled | WarmUp | Readings
Event = Hello | Status | Moved | Answer | ReplyEvent | StateEvent
Emit = Callable[[StateEvent], None]  # How the engine reports what it is doing.
