"""The queries that a client can send about the loaded model, each followed by the type of its answer."""

from typing import Literal

from msgspec import Struct

from tpuchat.protocol.options import EngineOptions, Templating
from tpuchat.protocol.records import Alternative, Plan, Problem, Turn


class _Query(Struct, tag=True):
    pass


class Replan(_Query):
    """Plan the loaded model with other sharding, without applying it. Answered by Replanned."""

    tp: int | Literal["auto"]
    rules: dict[str, str]


class Replanned(Struct, frozen=True):
    plan: Plan | None = None
    problem: Problem | None = None
    nearest_rules: dict[str, str] = {}  # Rules that would fix the problem.


class JudgeStyles(_Query):
    """Try each style that suits `pattern` on top of these overrides. Answered by a list of StyleVerdict."""

    tp: int
    rules: dict[str, str]
    pattern: str


class StyleVerdict(Struct, frozen=True):
    """What the planner makes of one style for one pattern."""

    style: str
    refusal: str = ""  # Why it would be refused. Empty if it would load.
    companions: dict[str, str] = {}  # Rules for other patterns, with which a refused style would load.
    weight_bytes_per_rank: int = 0  # All of the weights on the fullest rank, if it would load by itself.


class Tokenize(_Query):
    """Split text into tokens. Answered by a list of Piece."""

    text: str


class ExplainPrompt(_Query):
    """Show which tokens of a prompt came from the chat template and not from `turns`. Answered by a list of Piece."""

    ids: list[int]
    turns: list[Turn]


class Piece(Struct, frozen=True):
    """One token, with its text and bytes."""

    id: int
    text: str
    hex: str  # The token's bytes, in hexadecimal.
    special: bool
    injected: bool = False  # Whether the chat template added it.


class ListTokenBytes(_Query):
    """Answered by a list with the bytes of every token, by its id."""


class MeasureTensor(_Query):
    """Compute the statistics of one loaded weight, across all ranks. Answered by TensorStats."""

    name: str


class TensorStats(Struct, frozen=True):
    """A tensor's statistics. The minimum, maximum, mean, deviation and histogram cover only its finite values."""

    count: int
    nans: int
    infinities: int
    min: float
    max: float
    mean: float
    deviation: float
    histogram: list[int]


class Lens(_Query):
    """Run the logit lens: what each layer predicts after `ids`. Answered by a list of LayerGuess."""

    ids: list[int]
    chosen_id: int
    pad_to: int = 0  # Where each length compiles, `ids` are padded to at least this, so that queries share a program.


class LayerGuess(Struct, frozen=True):
    """One layer's most likely tokens, and the logprob that it gives to the token that was chosen."""

    layer: int
    top: list[Alternative]
    chosen_logprob: float


class Encode(_Query):
    """Tokenize texts, and chats through the template. Answered by a list of Encoded."""

    documents: list["Document"]
    templating: Templating = Templating()
    template_source: str | None = None  # The text of `templating.chat_template`.
    raw: bool = False  # Join a chat's messages with no template.
    as_prompts: bool = False  # Whether each chat is to end where the model would begin its reply.


class Document(Struct, frozen=True):
    """A text or a chat."""

    content: str | list[Turn]
    where: str  # Its place, for messages, such as "line 58 of chats.jsonl".

    @property
    def characters(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        return sum(len(turn.content) + len(turn.reasoning) for turn in self.content)


class Encoded(Struct, frozen=True):
    ids: list[int]
    texts: list[str]  # Each token's text. A character that is split over tokens is in the last of them.
    scored: list[int]  # The positions whose loss counts: all but the first in a text, and the assistant's in a chat.
    scored_bytes: int  # The size of those tokens' text in UTF-8.
    starts_with_bos: bool
    notices: list[str]


class ScoreWindows(_Query):
    """Run the model over each window by itself. Answered by a list of WindowScore."""

    windows: list["Window"]
    pad_to: int  # Where each length compiles, no window is padded past this.
    keep_top: int = 0  # How many of the likeliest tokens to report at each target.


class Window(Struct, frozen=True):
    ids: list[int]
    targets: list[int]  # The positions in `ids` of the tokens to predict, from 1 up.
    reference: "TopTokens | None" = None  # Another model's predictions, to compare with.


class TopTokens(Struct, frozen=True):
    """The likeliest tokens at each target of a window, as the bytes of two arrays [targets, tokens]."""

    ids: bytes  # int32
    logprobs: bytes  # float32


class WindowScore(Struct, frozen=True):
    """One entry in each list for each target."""

    losses: list[float]  # In nats.
    guess_ids: list[int]  # The token that the model found likeliest.
    guesses: list[str]  # Its text.
    guess_logprobs: list[float]
    kl: list[float]  # From the reference's distribution to the model's. Empty without a reference.
    top: TopTokens | None


class MeasureActivations(_Query):
    """Measure each layer's output for a prompt, and find where it stops being finite. Answered by Activations."""

    ids: list[int]


class LayerActivation(Struct, frozen=True):
    """One layer's output. The norm and the largest value are None if any of it is NaN or infinite."""

    layer: int
    name: str
    norm: float | None  # The L2 norm of a token's hidden state, averaged over the tokens.
    max: float | None  # The largest absolute value.
    max_at: int | None  # The position of the token that has it.


class NonFinite(Struct, frozen=True):
    """The first module that gave NaN or infinity."""

    module: str
    kind: Literal["NaN", "infinity"]
    weight: str | None  # A weight of that module that is not finite itself, if it has one.


class Activations(Struct, frozen=True):
    layers: list[LayerActivation]
    first_non_finite: NonFinite | None


class MeasureAttention(_Query):
    """Find what the last of `ids` attends to. Answered by Attention. Another layer or head of it needs no new pass."""

    ids: list[int]
    layer: int | None = None  # None averages the layers.
    head: int | None = None  # None averages the heads.


class Attention(Struct, frozen=True):
    weights: list[float]  # One for each of the ids. They add up to less than 1 if the model has attention sinks.
    layers: list[int]  # The layers that have attention.
    heads: int  # How many the chosen layer has, or the fewest of any layer.


class Detect(_Query):
    """Test tokens for a watermark. Answered by Detection."""

    method: Literal["green", "synthid"]
    keys: tuple[int, ...]
    ids: list[int]


class Detection(Struct, frozen=True):
    method: str
    scored_tokens: int
    score: float  # The share of green tokens, or SynthID's mean g-value.
    chance: float  # The expected score of text without a watermark.
    z: float
    marked: bool
    marks: list[float | None]  # Each token's own score, or None for a token that was not scored.


class CheckCacheInPlace(_Query):
    """Run one decode step on a single rank. Answered by whether it reused the KV cache's memory."""


class Reconfigure(_Query):
    """Check other options, or changed files, and apply them if that needs no restart. Only the front asks this.

    It is answered by whether they were applied, or refused if they could not be loaded at all.
    """

    options: EngineOptions


GroupQuery = MeasureTensor | Lens | ScoreWindows | MeasureActivations | MeasureAttention  # Every rank takes part.
TextQuery = Tokenize | ExplainPrompt | ListTokenBytes | Encode | Detect
Query = Replan | JudgeStyles | TextQuery | GroupQuery | CheckCacheInPlace | Reconfigure
# These queries are queued with the replies, because they use the chips or briefly set torch's default dtype.
WAIT_THEIR_TURN = GroupQuery | CheckCacheInPlace | Reconfigure
