"""The presence penalty, the frequency penalty and the logit bias of OpenAI's API."""

from collections import defaultdict

import torch
from torch import Tensor


class Penalties:
    """Shifts the scores of one reply's tokens. Unlike the repetition penalty, it does not count the prompt's."""

    def __init__(self, presence: float, frequency: float, bias: dict[int, float]) -> None:
        self._presence, self._frequency = presence, frequency
        self._shifts = defaultdict(float, bias)
        self._written: set[int] = set()

    def apply(self, scores: Tensor) -> Tensor:
        shifts = {id: shift for id, shift in self._shifts.items() if id < len(scores)}
        ids = torch.tensor(list(shifts), dtype=torch.long)
        return scores.index_add(0, ids, torch.tensor(list(shifts.values()), dtype=scores.dtype))

    def accept(self, token: int) -> None:
        self._shifts[token] -= self._frequency + (0 if token in self._written else self._presence)
        self._written.add(token)
