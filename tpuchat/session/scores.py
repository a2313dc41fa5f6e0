"""What scoring finds: each token's loss, the figures that sum them up, and how far two models are apart."""

import heapq
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tpuchat.protocol.records import Problem, Setup

KL_TOP_TOKENS = 64
NEGLIGIBLE_KL = 1e-6  # Rounding alone can give this much.
_LARGEST_EXPONENT = 700
_TOKENS_BEFORE = 12


@dataclass
class ScoredDocument:
    """One text or chat. `ids` and `texts` have every token, and the other lists one entry for each that is scored."""

    where: str  # Such as "line 58 of chats.jsonl".
    ids: Sequence[int]
    texts: list[str]
    positions: Sequence[int]  # Of the scored tokens, in `ids`.
    bytes: int  # The size of the scored tokens' text in UTF-8.
    starts_with_bos: bool
    is_chat: bool
    losses: "array[float]" = field(default_factory=lambda: array("f"))  # In nats.
    guess_ids: "array[int]" = field(default_factory=lambda: array("i"))  # The token that the model found likeliest.
    guesses: list[str] = field(default_factory=list)  # Its text.
    guess_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    kl: "array[float]" = field(default_factory=lambda: array("f"))  # Empty unless there is a side to compare with.


class ScoredToken(NamedTuple):
    document: int  # Its index in `Score.documents`.
    entry: int  # Its index in that document's `losses`.
    where: str
    position: int
    before: str  # The text that leads up to it.
    text: str
    loss: float
    guess: str
    guess_logprob: float


@dataclass
class Score:
    """One model's loss on some documents."""

    label: str  # The model's short name, and the settings in which it differs from the other side.
    setup: Setup
    window: int
    stride: int
    documents: list[ScoredDocument]
    notices: list[str]
    against: "Against | None" = None

    @cached_property
    def tokens(self) -> int:
        return sum(len(document.positions) for document in self.documents)

    @cached_property
    def loss(self) -> float:
        """In nats per token."""
        return math.fsum(math.fsum(document.losses) for document in self.documents) / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, _LARGEST_EXPONENT))

    @property
    def bits_per_byte(self) -> float:
        size = sum(document.bytes for document in self.documents)
        return self.loss * self.tokens / math.log(2) / max(size, 1)

    @property
    def notices_of_both_sides(self) -> list[str]:
        return list(dict.fromkeys([*self.notices, *(self.against.score.notices if self.against else [])]))

    def token(self, document: int, entry: int) -> ScoredToken:
        one = self.documents[document]
        position = one.positions[entry]
        before, text = "".join(one.texts[max(position - _TOKENS_BEFORE, 0) : position]), one.texts[position]
        prediction = (one.losses[entry], one.guesses[entry], one.guess_logprobs[entry])
        return ScoredToken(document, entry, one.where, position, before, text, *prediction)

    def worst(self, count: int) -> list[ScoredToken]:
        """The tokens with the highest loss."""
        return self._highest(count, [document.losses for document in self.documents])

    def differences(self, count: int) -> list["Difference"]:
        """The tokens at which the two sides' predictions are furthest apart, if they can be compared."""
        if not self.against or self.against.kl is None:
            return []
        other, kl = self.against.score, [document.kl for document in self.documents]
        return [
            Difference(kl[token.document][token.entry], token, other.token(token.document, token.entry))
            for token in self._highest(count, kl)
        ]

    def _highest(self, count: int, values: Sequence[Sequence[float]]) -> list[ScoredToken]:
        def places() -> Iterator[tuple[int, int]]:
            return ((document, entry) for document, row in enumerate(values) for entry in range(len(row)))

        highest = heapq.nlargest(count, places(), key=lambda place: values[place[0]][place[1]])
        return [self.token(*place) for place in highest]


@dataclass
class Against:
    """The side that a score is compared with. Both figures are None if the sides read different tokens."""

    score: Score
    kl: float | None  # In nats per token, from this side's distribution to the main model's, over its top tokens.
    top1_agreement: float | None  # The share of tokens at which both sides find the same token likeliest.


class Difference(NamedTuple):
    kl: float
    token: ScoredToken
    against: ScoredToken


class Checkpoint(NamedTuple):
    """One checkpoint of a training run, with its score or the reason why it has none."""

    name: str  # Its folder within the run's.
    model: str  # What to load it by.
    step: int | None
    score: Score | None = None
    problem: Problem | None = None


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    scored = [(one.score.loss, index) for index, one in enumerate(checkpoints) if one.score]
    return checkpoints[min(scored)[1]] if scored else None
