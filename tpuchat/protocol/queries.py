"""Questions about the loaded model, each beside the type of its answer."""

from typing import Literal

from msgspec import Struct

from tpuchat.protocol.records import Alternative, Plan, Problem, Turn


class _Query(Struct, tag=True, frozen=True):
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


Query = Replan | Tokenize | ExplainPrompt | MeasureTensor | Lens
NEED_THE_CHIPS = (MeasureTensor, Lens)  # These wait their turn with the replies.
