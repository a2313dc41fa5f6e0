"""Choosing the next token.

The draw is one uniform number from the host, looked up in the cumulative distribution. So a seed means the
same on every device, and the settings are plain tensors that never make a new shape.
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpuchat.errors import Failure
from tpuchat.protocol.options import MAX_ALTERNATIVES, Sampling

_LOWEST = -1e4  # Stands for a log-probability of minus infinity, which JSON cannot hold.

_PER_PEAK = 32  # Scores of which only the largest is kept, in the search for the top k.


class Logprobs(NamedTuple):
    logprob: float
    entropy: float
    top: list[tuple[int, float]]


class Choice(NamedTuple):
    token: int
    odds: Logprobs | None


def penalize(logits: Tensor, penalty: Tensor | float) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def weigh(ordered: Tensor, settings: Tensor) -> Tensor:
    """Unnormalised probabilities for scores in falling order, filtered as transformers' warpers do, in their order."""
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    weights = ((ordered - ordered[0]) / temperature.clamp(min=1e-20)).exp()  # The first is 1.
    count = ordered.shape[0]
    last_kept = torch.where(top_k > 0, top_k, count).clamp(max=count).long() - 1
    weights = weights * (ordered >= ordered.gather(0, last_kept[None]))
    running = weights.cumsum(0)
    weights = weights * ((running - weights < top_p * running[-1]) | (top_p >= 1) | (running == weights))
    return weights * (weights >= min_p)


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """A place among weights in falling order."""
    running = weights.cumsum(0)
    return torch.minimum((running <= uniform * running[-1]).sum(), (weights > 0).sum() - 1).clamp(min=0)[None]


def summarize(logits: Tensor, token: Tensor, alternatives: int) -> Tensor:
    """All that the host needs of a step, in one small tensor: token, logprob, entropy, top ids, top logprobs."""
    logprobs = logits.log_softmax(0).clamp(min=_LOWEST)
    entropy = -(logprobs.exp() * logprobs).sum()
    top = logprobs.topk(min(alternatives, logits.shape[0]))
    return torch.cat([token.float(), logprobs.gather(0, token), entropy[None], top.indices.float(), top.values])


def choose_on_chip(logits: Tensor, seen: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """One program of fixed shape for every setting. logits and seen: [vocabulary]."""
    scores = torch.where(seen, penalize(logits, settings[4]), logits)
    ordered, ids = scores.sort(descending=True, stable=True)
    place = draw(weigh(ordered, settings), settings[5]) * (settings[0] > 0)
    token = ids.gather(0, place)
    seen = seen | (torch.arange(logits.shape[0], device=logits.device) == token)
    return summarize(logits, token, MAX_ALTERNATIVES), seen


class Sampler:
    """One reply's choices, made on the host, where looking at the likely tokens alone saves sorting them all."""

    def __init__(self, sampling: Sampling, prompt: list[int], alternatives: int | None) -> None:
        self._sampling = sampling
        self._alternatives = alternatives
        self._random = random.Random(sampling.seed)
        self._seen_ids = set(prompt)

    def choose(self, logits: Tensor, own: Tensor | None = None) -> Choice:
        logits = logits.float().cpu()
        token = self._pick(self._penalized(logits))
        self._seen_ids.add(int(token))
        if self._alternatives is None:
            return Choice(int(token), None)
        return self._unpack(summarize(logits if own is None else own.float().cpu(), token, self._alternatives))

    def _penalized(self, logits: Tensor) -> Tensor:
        if self._sampling.repetition_penalty in (None, 1):
            return logits
        seen = torch.from_numpy(np.fromiter(self._seen_ids, np.int64))
        return logits.index_put((seen,), penalize(logits[seen], self._sampling.repetition_penalty or 1))

    def _pick(self, scores: Tensor) -> Tensor:
        ordered, ids = self._candidates(scores)
        if not self._sampling.temperature:
            return ids
        settings = self._next_settings()
        return ids[draw(weigh(ordered, settings), settings[5])]

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Scores in falling order and their ids, for at least every token that the settings could keep."""
        scores = logits.numpy()
        best = int(scores.argmax())
        _require_finite(scores[best])
        temperature, top_k = self._sampling.temperature, self._sampling.top_k
        if not temperature:
            return logits[best : best + 1], torch.tensor([best])
        if top_k and top_k * _PER_PEAK < len(scores):
            # The k-th largest of some scores is no larger than the k-th largest of all, and far quicker to find.
            peaks = scores[: len(scores) // _PER_PEAK * _PER_PEAK].reshape(_PER_PEAK, -1).max(0)
            floor = np.partition(peaks, -top_k)[-top_k]
        else:
            floor = scores[best] - temperature * math.log(len(scores) * 2**24)  # The rest cannot add up to one ulp.
        ids = torch.from_numpy(np.flatnonzero(scores >= floor))
        ordered, order = logits[ids].sort(descending=True, stable=True)
        return ordered, ids[order]

    def _next_settings(self) -> Tensor:
        s = self._sampling
        values = [s.temperature or 0, s.top_k or 0, s.top_p or 1, s.min_p or 0, s.repetition_penalty or 1]
        return torch.tensor([*values, self._random.random()], dtype=torch.float32)

    def _unpack(self, summary: Tensor) -> Choice:
        token, logprob, entropy, *top = summary.tolist()
        _require_finite(entropy)
        if self._alternatives is None:
            return Choice(int(token), None)
        ids, logprobs = top[: len(top) // 2], top[len(top) // 2 :]
        pairs = list(zip(map(int, ids), logprobs, strict=True))
        return Choice(int(token), Logprobs(logprob, entropy, pairs[: self._alternatives]))


ChipProgram = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class ChipSampler(Sampler):
    """The same choices, made where the logits are: one launch and one small copy for each token."""

    def __init__(self, program: ChipProgram, sampling: Sampling, prompt: list[int], alternatives: int | None) -> None:
        super().__init__(sampling, prompt, alternatives)
        self._program = program
        self._seen: Tensor | None = None

    def choose(self, logits: Tensor, own: Tensor | None = None) -> Choice:
        if own is not None:
            return super().choose(logits, own)
        if self._seen is None:
            seen = torch.zeros(logits.shape, dtype=torch.bool)
            seen[list(self._seen_ids)] = True
            self._seen = seen.to(logits.device)
        summary, self._seen = self._program(logits, self._seen, self._next_settings().to(logits.device))
        return self._unpack(summary.cpu())


def _require_finite(value: float) -> None:
    if not math.isfinite(value):
        fix = "Look for NaNs in its weights on the Inspect screen, or try --dtype float32. /restart empties the cache."
        raise Failure("The model's output is not a number (NaN or infinity).", fix)
