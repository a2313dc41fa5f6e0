"""Commands go down to the engine and events come up."""

from msgspec import Raw, Struct

from tpuchat.protocol.options import EngineOptions, Sampling
from tpuchat.protocol.queries import Query
from tpuchat.protocol.records import NO_START, Compile, Loaded, Problem, RankReading, Reply, Start, TokenLogprobs, Turn


class Tagged(Struct, tag=True):
    pass


class Hello(Tagged):
    """The first message each way. Its form never changes, so that any two versions can tell that they differ."""

    version: str
    pid: int


class Attach(Tagged):
    """Become a client: get the engine's state and every later event, and keep it alive."""

    keep_warm_s: float


class Leave(Tagged):
    """A deliberate goodbye. The engine ends unless it is kept or has other clients."""

    keep: bool


class Shutdown(Tagged):
    pass


class Generate(Tagged):
    id: str
    turns: list[Turn]
    sent_at: float  # When the user asked, which may be before the engine was ready.
    sampling: Sampling = Sampling()
    raw: bool = False
    logprobs: int | None = None
    start: Start = NO_START
    watermark_keys: tuple[int, ...] = ()


class Cancel(Tagged):
    id: str


class Follow(Tagged):
    """Replay a reply so far and stream the rest."""

    id: str


class Ask(Tagged):
    id: str
    query: Query


class Status(Tagged):
    """Follows the engine's Hello."""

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
    loaded: Loaded


class Moved(Tagged):
    """The launcher has handed the socket to rank 0: connect again."""


class Compiling(Tagged):
    kind: str
    shape: str
    reason: str
    started_at: float


class Compiled(Tagged):
    compile: Compile


class WarmUp(Tagged):
    done: int
    total: int


class Readings(Tagged):
    """Sent every second, so their absence shows a frozen engine."""

    ranks: list[RankReading]


class Snapshot(Tagged):
    """A reply as it stands: at its start, on Follow, and at its end, when it has a finish reason."""

    id: str
    reply: Reply


class Token(Tagged):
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
    value: Raw


class Refused(Tagged):
    """A request failed, and the engine lives on."""

    id: str
    problem: Problem


Command = Hello | Attach | Leave | Shutdown | Generate | Cancel | Follow | Ask
ReplyEvent = Snapshot | Token | Refused
StateEvent = Progress | Notice | Ready | Compiling | Compiled | WarmUp | Readings
Event = Hello | Status | Moved | Answer | ReplyEvent | StateEvent
