"""Sampling on the host, where it is cheap to pick out the likely tokens and sort only those."""

import math
import random
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tpuchat.engine.generation import sampling
from tpuchat.engine.generation.sampling import Sample, SamplingParams
from tpuchat.protocol.options import Sampling

_GROUP = 32  # The search for the top k splits the scores into interleaved groups of this many, and takes their peaks.


class LogitsProcessor(Protocol):
    """Changes the scores before each token of a reply is sampled."""

    def apply(self, scores: Tensor) -> Tensor:
        """Return new scores: [vocabulary]."""

    def accept(self, token: int) -> None:
        """Note the token that came next."""


class HostSampler:
    """Samples the tokens of one reply."""

    def __init__(self, settings: Sampling, prompt: list[int], alternatives: int | None) -> None:
        self._settings = settings
        self._params = SamplingParams.unpack(SamplingParams.pack(settings))
        self._alternatives = alternatives
        self._random = random.Random(settings.seed)
        self._seen_ids = set(prompt)
        self.processors: list[LogitsProcessor] = []  # They follow the repetition penalty, and precede the filters.

    def sample(self, logits: Tensor, raw_logits: Tensor | None = None) -> Sample:
        """Sample from `logits`: [vocabulary]. If generate() has changed them, `raw_logits` are the model's own."""
        logits = logits.cpu().float()
        scores = self._penalized(logits)
        for processor in self.processors:
            scores = processor.apply(scores)
        token = self._pick(scores)
        self._seen_ids.add(token)
        for processor in self.processors:
            processor.accept(token)
        if self._alternatives is None:
            return Sample(token)
        logprobs = sampling.log_softmax(logits if raw_logits is None else raw_logits.cpu().float())
        top = logprobs.topk(min(self._alternatives, len(logprobs)))
        summary = sampling.pack_summary(logprobs, torch.tensor([token]), top.values, top.indices)
        return sampling.unpack_summary(summary, self._alternatives)

    def _penalized(self, logits: Tensor) -> Tensor:
        penalty = self._settings.repetition_penalty or 1
        if penalty == 1:
            return logits
        seen = torch.from_numpy(np.fromiter(self._seen_ids, np.int64))
        seen = seen[seen < len(logits)]  # Some models can read tokens that they cannot write.
        return logits.index_put((seen,), sampling.penalize(logits[seen], penalty))

    def _pick(self, scores: Tensor) -> int:
        if not self._settings.temperature:
            return _best(scores)
        weights, ids = self._candidates(scores)
        return int(ids[sampling.draw_sorted(weights, self._next_uniform())])

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The filtered weights in descending order, and their ids, for every token that the settings could keep."""
        values, highest = scores.numpy(), scores[_best(scores)].item()
        temperature, top_k = self._settings.temperature or 0, self._settings.top_k
        if top_k and top_k * _GROUP < len(values):
            # The k-th highest of the groups' peaks is no higher than the k-th highest score, and far quicker to find.
            peaks = values[: len(values) // _GROUP * _GROUP].reshape(_GROUP, -1).max(0)
            floor = np.partition(peaks, -top_k)[-top_k]
        else:
            # All the scores below this one together weigh less than float32 can add to the highest.
            floor = highest - temperature * math.log(len(values) * 2**24)
        ids = torch.from_numpy(np.flatnonzero(values >= floor))
        sorted_scores, order = scores[ids].sort(descending=True, stable=True)
        return sampling.filter_sorted(sorted_scores, self._params), ids[order]

    def _next_uniform(self) -> Tensor:
        return torch.tensor(self._random.random(), dtype=torch.float32)


def _best(scores: Tensor) -> int:
    """The id of the highest score. numpy finds it faster than torch, and takes a NaN for the highest."""
    values = scores.numpy()
    best = int(values.argmax())
    sampling.require_finite(values[best])
    return best
