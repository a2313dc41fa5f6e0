"""Plain data that both sides hold, show and store."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from tpuchat.protocol.options import EngineOptions, Sampling

Role = Literal["system", "user", "assistant"]
FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]


class Problem(Struct, frozen=True):
    cause: str
    fix: str = ""
    bad_input: bool = False

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}".strip()


class Turn(Struct, frozen=True):
    role: Role
    content: str


class Compile(Struct, frozen=True, kw_only=True):
    kind: str
    shape: str
    reason: str
    seconds: float
    cached: bool
    rank: int = 0
    graphs: int = 0  # Dynamo graphs.
    programs: int = 0  # XLA programs, on a TPU.
    programs_cached: int = 0
    unexpected: bool = False


class Alternative(Struct, frozen=True):
    id: int
    logprob: float
    text: str


class TokenLogprobs(Struct, frozen=True):
    """The model's own view of one token, before any sampling setting."""

    id: int
    logprob: float
    text: str
    entropy: float  # In nats.
    top: list[Alternative]


class Start(Struct, frozen=True):
    """Tokens that a reply begins with, to go on from a cut or from another token."""

    ids: list[int] = []
    logprobs: list[TokenLogprobs] = []
    prompt_ids: list[int] = []  # What they first followed.


NO_START = Start()


class Timings(Struct):
    compile_s: float = 0.0
    prefill_s: float = 0.0
    first_token_s: float = 0.0
    decode_tokens_per_s: float | None = None  # None for a reply of one token.
    bandwidth_share: float | None = None  # None where the memory's bandwidth is not known.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Rule(Struct, frozen=True):
    style: str
    source: Literal["default", "auto", "user"]
    reason: str
    shard_shape: list[int] = []
    bytes_per_rank: int = 0


class Plan(Struct, frozen=True, kw_only=True):
    model: str
    hardware: str
    dtype: str
    context: int
    tp_size: int
    reason: str  # Why this many chips.
    valid_tp_sizes: list[int]
    fits: bool
    max_context: int
    memory_bytes: int  # Of one rank.
    needed_bytes: int  # On the fullest rank: weights, every copy of the cache, and working memory.
    weight_bytes_per_rank: list[int]
    cache_bytes_per_rank: list[int]
    rules: dict[str, Rule]
    advice: str = ""  # What would make it fit.
    snippet: str = ""  # Python that loads the model this way.
    quantization: str | None = None
    quantized_bytes: int | None = None  # As stored. Some schemes expand as they load.
    obstacle: Problem | None = None  # Why it cannot run on this hardware, whatever its size.


class Hardware(Struct, frozen=True, kw_only=True):
    device: Literal["tpu", "cuda", "cpu"]
    name: str
    reason: str  # Why this device.
    count: int  # On each host.
    memory_bytes: int  # Of one chip; on a CPU, of the host.
    tp_sizes: list[int]
    hosts: int = 1
    topology: str = ""
    bytes_per_second: float | None = None


class Setup(Struct, frozen=True, kw_only=True):
    """All that a reply depends on, besides its prompt and sampling."""

    model: str
    revision: str | None
    device: str
    chip: str
    dtype: str
    tp_size: int
    tp_plan: dict[str, str]
    context: int
    versions: dict[str, str]
    adapter: str | None = None
    adapter_revision: str | None = None


class Loaded(Struct, frozen=True, kw_only=True):
    """A running engine's effective settings."""

    options: EngineOptions
    setup: Setup
    hardware: Hardware
    plan: Plan  # With shapes and bytes read back from the loaded ranks.
    sampling: Sampling  # The model's own defaults.
    loop: Literal["static", "generate"]
    has_chat_template: bool
    vocabulary: int
    eos_ids: list[int]
    active_share: float  # Of the weights, how much one token reads. Below 1 for a mixture of experts.
    swapped_layers: dict[str, int] | None = None  # With `kernels`: how many of each class.

    def bytes_read_by_a_step(self, cached_tokens: float) -> float:
        """On one chip."""
        weights, cache = self.plan.weight_bytes_per_rank[0], self.plan.cache_bytes_per_rank[0]
        return weights * self.active_share + cache * cached_tokens / self.plan.context


class Beam(Struct, frozen=True, kw_only=True):
    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: FinishReason
    score: float  # generate()'s: the sum of log-probabilities, over the length.


class Reply(Struct, kw_only=True):
    """One reply, whole or so far. Stored as JSON, so a field is never renamed and a new one has a default."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    cached_tokens: int = 0
    dropped_messages: int = 0
    finish_reason: FinishReason | None = None
    notices: list[str] = []
    compiles: list[Compile] = []
    timings: Timings = field(default_factory=Timings)
    token_seconds: list[float] = []
    logprobs: list[TokenLogprobs] = []
    sampling: Sampling = Sampling()
    setup: Setup | None = None
    score: float | None = None  # Of a beam.
    beams: list[Beam] = []  # All of them, best first, on the reply that is the best.

    def as_beam(self, beam: Beam) -> "Reply":
        return replace(self, **asdict(beam), beams=[])


class RankReading(Struct, frozen=True, kw_only=True):
    """One rank's state. None means that the reading is not available."""

    rank: int
    host: str
    pid: int
    state: str
    compiling: bool = False
    steps: int = 0
    weight_bytes: int | None = None
    cache_bytes: int | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    duty_cycle: float | None = None
    trouble: str = ""


class Trial(Struct, frozen=True):
    """One round of a benchmark."""

    ids: list[int]
    new_tokens: int


class Speed(Struct, frozen=True, omit_defaults=True):
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    host_bytes_per_s: float | None = None  # How fast the host's memory could be read just then.
