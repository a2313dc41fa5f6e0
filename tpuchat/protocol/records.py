"""The plain records that the engine and its clients exchange, show and store."""

import secrets
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from tpuchat.protocol.options import EngineOptions, Sampling, Templating, Thinking

Role = Literal["system", "user", "assistant", "tool"]  # Only the endpoint's requests have a tool's turns.
FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]
Fingerprints = dict[str, str]  # Each local folder or GGUF file of a model, and a digest that changes when its files do.


class Problem(Struct, frozen=True):
    """An error for the user to read: what went wrong, and what to do about it."""

    cause: str
    fix: str = ""
    bad_input: bool = False
    about: str = ""  # The part of a request that is at fault, for code to act on, such as "tools" or "context".

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}".strip()


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # A JSON object.

    @staticmethod
    def new_id() -> str:
        """Mistral's chat templates refuse any id that is not nine letters or digits."""
        return secrets.token_hex(5)[:9]


class Turn(Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str
    reasoning: str = ""
    continues: bool = False  # Whether this is the rest of the assistant's message before it.
    cut_short: bool = False  # Whether it is a reply that stopped before the model ended its turn.
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # On a tool's turn, the call whose result it is.
    name: str = ""  # Of the speaker, or of the tool.

    @property
    def is_empty_reply(self) -> bool:
        return self.role == "assistant" and not (self.content or self.tool_calls)

    def as_reply(self) -> "Reply":
        """Return a finished reply that has no tokens and no setup, for a turn that no model wrote here."""
        return Reply(text=self.content, reasoning=self.reasoning, finish_reason="eos")


class Compile(Struct, frozen=True, kw_only=True):
    """The record of one finished compile."""

    kind: str
    shape: str
    reason: str
    seconds: float
    cached: bool
    rank: int = 0
    graphs: int = 0  # Dynamo graphs.
    programs: int = 0  # XLA programs, on a TPU.
    programs_cached: int = 0
    unexpected: bool = False  # Whether it happened outside the declared shapes.


class Alternative(Struct, frozen=True):
    """One of the most likely tokens at a position."""

    id: int
    logprob: float
    text: str


class TokenLogprobs(Struct, frozen=True):
    """A token's logprob and its alternatives, from the raw logits before any sampling setting is applied."""

    id: int
    logprob: float
    text: str
    entropy: float  # In nats.
    top: list[Alternative]


class Start(Struct, frozen=True):
    """The tokens that a reply is forced to begin with, to continue an earlier reply or to branch from it."""

    ids: list[int] = []
    logprobs: list[TokenLogprobs] = []
    prompt_ids: list[int] = []  # The prompt of the earlier reply.


NO_START = Start()


class Timings(Struct):
    compile_s: float = 0.0
    prefill_s: float = 0.0
    first_token_s: float = 0.0
    decode_tokens_per_s: float | None = None  # None for a reply of one token.
    bandwidth_share: float | None = None  # None where the memory's bandwidth is not known.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    host_s_per_token: float | None = None  # The time not spent waiting for the device. None where the host samples.


class Rule(Struct, frozen=True):
    """The parallel style for one pattern of a tp_plan, and why it was chosen."""

    style: str
    source: Literal["default", "auto", "user"]
    reason: str
    shard_shape: list[int] = []
    bytes_per_rank: int = 0


class Cut(Struct, frozen=True, kw_only=True):
    """How a plan divides the weight of one pattern among the ranks."""

    kind: str  # "linear", "embedding", "experts", "parameter" or "other".
    shape: list[int] = []  # Of the whole weight, as it is stored. Empty for a module with no weight of its own.
    axis: int | None = None  # The axis that is cut. None if every rank holds the whole weight.
    # The size of each piece along that axis. With fewer pieces than ranks, neighbouring ranks hold the same piece.
    sizes: list[int] = []
    packed: bool = False  # Whether the weight is two halves, and each piece takes an equal part of both.
    head_size: int = 0  # The size of an attention head, if that axis is made of them.
    holds_kv_heads: bool = False
    layers: int = 1  # How many layers have this weight.
    bytes: int = 0  # Of the whole weight in all of those layers. It is zero for an output layer that is tied.
    bytes_per_rank: int = 0  # What rank 0 holds of that.


class Plan(Struct, frozen=True, kw_only=True):
    """How a model is sharded across ranks, and how much memory that takes."""

    model: str
    hardware: str
    dtype: str
    context: int
    tp_size: int
    reason: str  # Why this tp_size was chosen.
    valid_tp_sizes: list[int]
    fits: bool
    max_context: int
    memory_bytes: int  # The memory available to one rank.
    needed_bytes: int  # On the fullest rank: weights, every copy of the cache, and working memory.
    weight_bytes_per_rank: list[int]
    cache_bytes_per_rank: list[int]  # Of one copy.
    rules: dict[str, Rule]
    overrides: dict[str, str] = {}  # The user's rules by their full patterns. On one rank they have no effect.
    cuts: dict[str, Cut] = {}  # For each rule, and for each layer that could have one, in the model's order.
    cache_copies: int = 1  # It is 2 where a step cannot update the cache in place.
    advice: str = ""  # What would make it fit.
    snippet: str = ""  # Python that loads the model this way.
    quantize: str | None = None  # What tpuchat turns the weights into as it loads them.
    quantization: str | None = None  # The checkpoint's own scheme.
    quantized_bytes: int | None = None  # As stored. Some schemes expand as they load.
    obstacle: Problem | None = None  # Why it cannot run on this hardware, whatever its size.


class Hardware(Struct, frozen=True, kw_only=True):
    device: Literal["tpu", "cuda", "cpu"]
    name: str
    reason: str  # Why this device was chosen.
    count: int  # The number of chips on each host.
    memory_bytes: int  # The memory of one chip, or of the whole host for a CPU.
    tp_sizes: list[int]
    hosts: int = 1
    topology: str = ""
    bytes_per_second: float | None = None
    chip_numbers: list[int] = []  # Of this host's visible chips, where they need not be 0 to `count` - 1.
    is_fallback: bool = False  # Whether this is the CPU of a host that has a GPU which torch cannot use.


class Setup(Struct, frozen=True, kw_only=True):
    """Everything that a reply depends on, other than its prompt and its sampling settings."""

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
    tokenizer: str | None = None  # Where the tokenizer came from, if not from the model or its adapter.
    quantize: str | None = None  # What tpuchat turned the weights into as it loaded them.

    @property
    def precision(self) -> str:
        return f"{self.dtype} with {self.quantize} weights" if self.quantize else self.dtype


class Loaded(Struct, frozen=True, kw_only=True):
    """A running engine's effective settings."""

    options: EngineOptions
    setup: Setup
    hardware: Hardware
    plan: Plan  # With shapes and bytes read back from the loaded ranks.
    sampling: Sampling  # The model's own defaults, and those of generate() for the rest.
    sampling_from_model: list[str] = []  # The names of those that the model's generation config gives.
    loop: Literal["static", "generate"]
    has_chat_template: bool
    vocabulary: int
    eos_ids: list[int]
    active_share: float  # The fraction of the weights' bytes that one token reads.
    swapped_layers: dict[str, int] | None = None  # With `kernels` on, how many layers of each class were replaced.
    ring_length: int = 0  # How many positions a layer with a sliding window keeps.
    ring_bytes: int = 0  # The part of a rank's cache that such layers take.
    tokenizer_files: Fingerprints = {}  # Of a local tokenizer that is in neither the model's folder nor the adapter's.

    def bytes_read_by_a_step(self, cached_tokens: float) -> float:
        """Return how many bytes of weights and KV cache one chip reads in one decode step."""
        weights, cache = self.plan.weight_bytes_per_rank[0], self.plan.cache_bytes_per_rank[0]
        of_rings = self.ring_bytes * min(cached_tokens / self.ring_length, 1) if self.ring_length else 0
        return weights * self.active_share + of_rings + (cache - self.ring_bytes) * cached_tokens / self.plan.context


class Beam(Struct, frozen=True, kw_only=True):
    """One finished hypothesis of a beam search."""

    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: FinishReason
    score: float  # As generate() reports it: the sum of the logprobs divided by the length.


class Reply(Struct, kw_only=True):
    """One reply, finished or in progress. It is stored as JSON, so never rename a field, and give new ones defaults."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    forced_tokens: int = 0  # How many of `token_ids` were given, by a branch or a continuation, and not sampled.
    cached_tokens: int = 0  # How many of the prompt's tokens and the forced ones were already in the cache.
    dropped_messages: int = 0
    finish_reason: FinishReason | None = None
    notices: list[str] = []
    compiles: list[Compile] = []
    timings: Timings = field(default_factory=Timings)
    token_seconds: list[float] = []
    logprobs: list[TokenLogprobs] = []
    sampling: Sampling = Sampling()
    templating: Templating = Templating()
    thinking: Thinking | None = None  # What the template's switch was set to, which may be less than was asked for.
    setup: Setup | None = None
    continues: bool = False  # Whether it is the rest of the assistant's message before it.
    score: float | None = None  # Set only for a result of beam search.
    beams: list[Beam] = []  # Every beam, best first. Set only on the reply that holds the best one.

    @property
    def input_tokens(self) -> int:
        """How many tokens the model was given before it sampled one. `cached_tokens` is a share of these."""
        # A reply that was saved without `forced_tokens` had at least one token that was not in the cache.
        at_least = self.cached_tokens + 1 if self.cached_tokens else 0
        return max(len(self.prompt_token_ids) + self.forced_tokens, at_least)

    @property
    def is_imported(self) -> bool:
        """Whether it was read from another tool's file, and so has neither tokens nor measurements."""
        return self.finish_reason == "eos" and self.setup is None

    def as_beam(self, beam: Beam) -> "Reply":
        """Return a copy of this reply with the text, tokens and score of another beam."""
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
    trouble: str = ""  # Why the rank counts as frozen or stalled. Empty if it is healthy.


class Trial(Struct, frozen=True):
    """One round of a benchmark."""

    ids: list[int]
    new_tokens: int


class Speed(Struct, frozen=True, omit_defaults=True):
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    host_bytes_per_s: float | None = None  # The host's memory bandwidth, measured at the same time.
    host_s_per_token: float | None = None
