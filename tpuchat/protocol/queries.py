"""Questions about the loaded model, each beside the type of its answer."""

from typing import Literal

from msgspec import Struct

from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Alternative, Plan, Problem, Turn


class _Query(Struct, tag=True):
    pass


class Replan(_Query):
    """Answered by Replanned."""

    tp: int | Literal["auto"]
    rules: dict[str, str]


class Replanned(Struct, frozen=True):
    plan: Plan | None = None
    problem: Problem | None = None
    nearest_rules: dict[str, str] = {}  # Rules that would cure the problem.


class Tokenize(_Query):
    """Answered by a list of Piece."""

    text: str


class ExplainPrompt(_Query):
    """Answered by a list of Piece, with `injected` set on what the template added to `turns`."""

    ids: list[int]
    turns: list[Turn]


class Piece(Struct, frozen=True):
    id: int
    text: str
    hex: str  # Its bytes.
    special: bool
    injected: bool = False


class MeasureTensor(_Query):
    """Answered by TensorStats."""

    name: str


class TensorStats(Struct, frozen=True):
    """Of the finite values."""

    count: int
    nans: int
    infinities: int
    min: float
    max: float
    mean: float
    deviation: float
    histogram: list[int]


class Lens(_Query):
    """What each layer predicts after `ids`. Answered by a list of LayerGuess."""

    ids: list[int]
    chosen_id: int


class LayerGuess(Struct, frozen=True):
    layer: int
    top: list[Alternative]
    chosen_logprob: float


class Detect(_Query):
    """Answered by Detection."""

    method: Literal["green", "synthid"]
    keys: tuple[int, ...]
    ids: list[int]


class Detection(Struct, frozen=True):
    method: str
    scored_tokens: int
    score: float  # The share of green tokens, or SynthID's mean g-value.
    chance: float  # The score of unmarked text.
    z: float
    marked: bool
    marks: list[float | None]  # Each token's own score, where it has one.


class Preflight(_Query):
    """Whether an engine with these options could start. Answered by None, or refused."""

    options: EngineOptions


Query = Replan | Tokenize | ExplainPrompt | MeasureTensor | Lens | Detect | Preflight
# These wait their turn with the replies: they need the chips, or set torch's default dtype for a moment.
WAIT_THEIR_TURN = (MeasureTensor, Lens, Preflight)
