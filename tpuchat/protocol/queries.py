"""The queries that a client can send about the loaded model, each followed by the type of its answer."""

from typing import Literal

from msgspec import Struct

from tpuchat.protocol.options import EngineOptions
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


Query = (
    Replan | JudgeStyles | Tokenize | ExplainPrompt | MeasureTensor | Lens | Detect | CheckCacheInPlace | Reconfigure
)
# These queries are queued with the replies, because they use the chips or briefly set torch's default dtype.
WAIT_THEIR_TURN = (MeasureTensor, Lens, CheckCacheInPlace, Reconfigure)
