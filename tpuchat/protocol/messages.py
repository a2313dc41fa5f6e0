"""The messages between clients and the engine's front, and between the front and rank 0."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Literal

from msgspec import Raw, Struct

from tpuchat.protocol.options import EngineOptions, Sampling, Templating
from tpuchat.protocol.queries import Query
from tpuchat.protocol.records import (
    NO_START,
    Compile,
    Fingerprints,
    Hardware,
    Loaded,
    Plan,
    Problem,
    RankReading,
    Reply,
    Start,
    TokenLogprobs,
    ToolCall,
    Turn,
)


class Tagged(Struct, tag=True):
    """The base of every message. The class name is encoded with it, so that the receiver can tell its type."""


class Hello(Tagged):
    """The first message in each direction. Its fields never change, so that any two versions can detect a mismatch."""

    version: str
    pid: int


class Launch(Struct, frozen=True):
    """How to start the ranks. They run in the Python and the environment of the client that asked for them."""

    options: EngineOptions
    python: str
    environment: dict[bytes, bytes]


class Attach(Tagged):
    """Become a client of an engine with these options, which is loaded first if need be. Answered or refused by id."""

    id: str
    launch: Launch
    keep_warm_s: float  # How long the engine stays loaded after this client has gone.


class Load(Tagged):
    """Change the engine's options. Ready ranks first finish the requests before it. Answered or refused by id."""

    id: str
    launch: Launch
    restart: bool = False  # Start the ranks again at once, even if nothing has changed.


class Leave(Tagged):
    """Disconnect on purpose. Unless `keep` is set or other clients are attached, the engine exits when it is idle."""

    keep: bool


class Shutdown(Tagged):
    """Stop the engine, even if other clients are attached."""


class Generate(Tagged):
    """Request a reply to `turns`, or the rest of the last one if that is the assistant's.

    The engine answers with Snapshot and Token events that carry the same id.
    """

    id: str
    turns: list[Turn]
    sent_at: float  # When the user asked, which may be before the engine was ready.
    sampling: Sampling = Sampling()
    raw: bool = False  # Skip the chat template.
    templating: Templating = Templating()
    template_source: str | None = None  # The text of `templating.chat_template`, as the client has just read it.
    logprobs: int | None = None  # How many alternatives to report per token. None reports no logprobs.
    start: Start = NO_START
    watermark_keys: tuple[int, ...] = ()
    history: bytes | None = None  # The path of the database that holds the message `id`. With None, nothing is saved.
    # The turns that are replies still being written, as their index and id. The front fills in their final text.
    unfinished_turns: dict[int, str] = {}
    prompt_ids: list[int] = []  # A prompt to complete as it is, in place of `turns`.
    logit_bias: dict[int, float] = {}
    schema_json: str | None = None  # The JSON schema that the answer must match, as text.
    tools_json: str | None = (
        None  # A JSON list, as `apply_chat_template` takes it. With a schema, no calls are looked for.
    )
    keep_all_turns: bool = False  # Refuse a prompt that is too long, rather than leave out old turns.
    strict_templating: bool = False  # Refuse a setting in `templating` that cannot be honoured, rather than ignore it.
    background: bool = False  # Whether a program is asking, so that a person's message may go ahead of it.


class Cancel(Tagged):
    id: str


class Follow(Tagged):
    """Replay a reply so far and stream the rest."""

    id: str


class Unfollow(Tagged):
    """Stop streaming a reply to this client, and let it go on."""

    id: str


class Ask(Tagged):
    """Send a query. The engine responds with an Answer or a Refused that carries the same id."""

    id: str
    query: Query


class Phase(Enum):
    """What the engine is doing, for code to act on. The words for people are in `Progress.activity`."""

    IDLE = auto()
    STARTING = auto()
    DOWNLOADING = auto()
    LOADING = auto()
    WARMING_UP = auto()
    PREFILL = auto()
    DECODE = auto()
    INSPECTING = auto()


class Status(Tagged, kw_only=True):
    """The engine's state, which it sends right after its Hello."""

    options: EngineOptions | None  # None until the first client has attached.
    running: bool  # Whether there are ranks. The front outlives them while a client is attached.
    ready: bool
    busy: bool
    clients: int
    device: str | None
    pids: list[int]
    activity: str
    warm_up: str = ""  # The shapes compiled so far, as in "4/12". Empty once none is left.
    problem: Problem | None  # Why the ranks ended, or which of them is frozen or stalled.


class Progress(Tagged):
    """What the engine is doing now."""

    phase: Phase
    activity: str = ""
    done: int = 0
    total: int = 0
    in_bytes: bool = False


class Notice(Tagged):
    text: str
    about_adapter: bool = False  # If so, it holds only until the adapter is changed.
    until_ready: bool = False  # If so, it holds only until the engine is ready.
    routine: bool = False  # If so, it only puts Placed into words, and every start sends one.


class Placed(Tagged):
    """Where the model will run. It is sent once the hardware is found, and again once its chips are reserved."""

    hardware: Hardware
    plan: Plan | None = None
    chips: list[int] = []  # The numbers of the chips that this host's ranks take, in the order of the ranks.


class Ready(Tagged):
    """The model has loaded, and the engine can generate."""

    loaded: Loaded
    pids: list[int]  # Of every rank, in order.


class Restarted(Tagged):
    """New ranks are starting, so nothing that the old ones reported holds any more."""


class Failed(Tagged):
    """The ranks have ended, or could not start."""

    problem: Problem
    is_final: bool = False  # Whether the front is exiting too, so that it can start no others.


class FilesChanged(Tagged):
    """The files of the loaded model or adapter are no longer those that were loaded."""

    names: list[str]


class Left(Tagged):
    """The answer to Leave. An engine that is finishing stays only to answer the messages of clients that have gone."""

    engine: Literal["exiting", "finishing", "staying"]


class Compiling(Tagged):
    kind: str
    shape: str
    reason: str
    started_at: float
    background: bool = False  # Whether replies go on meanwhile.


class Compiled(Tagged):
    compile: Compile


class WarmUp(Tagged):
    """How many of the declared shapes have been compiled."""

    done: int
    total: int
    pending: list[tuple[str, str]] = []  # The kind and the shape of each one that is left, in order.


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
    tool_calls: list[ToolCall] = []  # Those that this token completes.

    def add_to(self, reply: Reply) -> None:
        reply.token_ids.append(self.token_id)
        reply.token_seconds.append(self.seconds)
        reply.text += self.text
        reply.reasoning += self.reasoning
        reply.tool_calls += self.tool_calls
        if self.logprobs:
            reply.logprobs.append(self.logprobs)


class Answer(Tagged):
    id: str
    value: Raw  # The client decodes it as the type that its query expects.


class Refused(Tagged):
    """One request has failed. The engine keeps running."""

    id: str
    problem: Problem
    in_use: bool = False  # Whether the reason is that another client is using the engine.


class Planned(Tagged):
    """From the ranks to the front: which model they are about to read, and the state of its local files."""

    model: str
    device: str
    files: Fingerprints


class Heartbeats(Tagged):
    """From rank 0 to the front, every second: its own reading, and those that other ranks have sent since the last."""

    readings: list[RankReading]


Command = Hello | Attach | Load | Leave | Shutdown | Generate | Cancel | Follow | Unfollow | Ask
ReplyEvent = Snapshot | Token | Refused
StateEvent = (
    Progress | Notice | Placed | Ready | Compiling | Compiled | WarmUp | Readings | Restarted | Failed | FilesChanged
)
Event = Hello | Status | Left | Answer | ReplyEvent | StateEvent
RankEvent = Planned | Heartbeats | Answer | ReplyEvent | StateEvent
Emit = Callable[[StateEvent], None]  # How the engine reports what it is doing.
