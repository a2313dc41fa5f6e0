"""What the host's and the device's samplers share: the settings, the filters, and the summary of a step.

Each token takes one uniform number from the reply's seed, which is looked up in the cumulative distribution of the
tokens in descending order. So a seed means the same on every device, and no setting changes a program's shape.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tpuchat.engine.non_finite import NonFiniteOutput
from tpuchat.protocol.options import Sampling

_LOWEST_LOGPROB = -1e4  # Stands for minus infinity, which JSON cannot hold.


class SamplingParams(NamedTuple):
    """The sampling settings, as tensors with no dimensions."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor

    @staticmethod
    def pack(sampling: Sampling) -> Tensor:
        """The settings as one tensor, with a neutral value for each that is not set."""
        s = sampling
        values = [s.temperature or 0, s.top_k or 0, s.top_p or 1, s.min_p or 0, s.repetition_penalty or 1]
        return torch.tensor(values, dtype=torch.float32)

    @classmethod
    def unpack(cls, packed: Tensor) -> Self:
        return cls(*packed.unbind())


class Logprobs(NamedTuple):
    """The model's own view of a sampled token, before any sampling setting."""

    logprob: float
    entropy: float
    top: list[tuple[int, float]]  # The likeliest ids, each with its log-probability.


class Sample(NamedTuple):
    token: int
    logprobs: Logprobs | None = None


def penalize(logits: Tensor, penalty: Tensor | float) -> Tensor:
    """Apply the repetition penalty to every one of `logits`."""
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def to_weights(scores: Tensor, highest: Tensor, temperature: Tensor) -> Tensor:
    """Turn scores into unnormalized probabilities, in which the highest score has the weight 1."""
    return ((scores - highest) / temperature.clamp(min=1e-20)).exp()


def filter_sorted(scores: Tensor, params: SamplingParams) -> Tensor:
    """Weigh `scores`, which are sorted in descending order, with zeros for what top-k, top-p and min-p drop.

    The filters work as transformers' warpers do, and in their order.
    """
    weights = to_weights(scores, scores[0], params.temperature)
    count = scores.shape[0]
    last_of_top_k = torch.where(params.top_k > 0, params.top_k, count).clamp(max=count).long() - 1
    weights = weights * (scores >= scores.gather(0, last_of_top_k[None]))
    cumulative = weights.cumsum(0)
    is_first = cumulative == weights
    in_nucleus = cumulative - weights < params.top_p * cumulative[-1]
    weights = weights * (in_nucleus | is_first | (params.top_p >= 1))
    return weights * (weights >= params.min_p)


def draw_sorted(weights: Tensor, uniform: Tensor) -> Tensor:
    """Sample an index, as a tensor of one element, from `weights`, which are sorted in descending order."""
    cumulative = weights.cumsum(0)
    index = (cumulative <= uniform * cumulative[-1]).sum()
    last_possible = (weights > 0).sum() - 1
    return torch.minimum(index, last_possible).clamp(min=0)[None]


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(0).clamp(min=_LOWEST_LOGPROB)


def pack_summary(logprobs: Tensor, token: Tensor, top_logprobs: Tensor, top_ids: Tensor) -> Tensor:
    """Put all that the host needs of a step into one small tensor."""
    entropy = -(logprobs.exp() * logprobs).sum()
    return torch.cat([token.float(), logprobs.gather(0, token), entropy[None], top_ids.float(), top_logprobs])


def unpack_summary(summary: Tensor, alternatives: int | None) -> Sample:
    """Read what `pack_summary` wrote. With `alternatives` of None, the sample has no log-probabilities."""
    token, logprob, entropy, *top = summary.tolist()
    require_finite(entropy)
    if alternatives is None:
        return Sample(int(token))
    top_ids, top_logprobs = top[: len(top) // 2], top[len(top) // 2 :]
    pairs = list(zip(map(int, top_ids), top_logprobs, strict=True))
    return Sample(int(token), Logprobs(logprob, entropy, pairs[:alternatives]))


def require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise NonFiniteOutput
