"""Sampling and top-k with no sort of the vocabulary, which would take a TPU as long as half of a small model.

Imagine the tokens sorted by descending score, with ties in the order of their ids. Top-k, top-p and min-p each keep a
prefix of that list, and the draw picks the token at which the cumulative weight passes a target. Each of these is a
threshold on the score, and a threshold can be found by trying candidates and summing the weight above each one.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpuchat.engine.generation.sampling import SamplingParams, to_weights

_LANES = 128  # The vocabulary is laid out in rows of this width, which fill a TPU's vector registers.
_BITS_A_ROUND = 4


class _Tie(NamedTuple):
    """The tokens that share one score."""

    members: Tensor  # [rows, lanes], True for each of them.
    weight_each: Tensor
    weight_before: Tensor  # Of all the tokens with a higher score.


def sample(scores: Tensor, params: SamplingParams, uniform: Tensor) -> Tensor:
    """Return the token, as a tensor of one element, that sorting `scores` would give for the same `uniform`."""
    rows = _in_rows(scores)
    keys, weights = _sort_keys(rows), to_weights(rows, rows.amax(), params.temperature)

    key_of_kth = _search(keys, torch.ones_like(weights), target=params.top_k - 1)
    weights = weights * ((keys >= key_of_kth) | (params.top_k <= 0))

    # Top-p can keep just a part of a tie, so we track the total weight that it keeps. It always keeps the best token.
    nucleus = params.top_p * weights.sum()
    edge = _tie_at(keys, weights, nucleus)
    kept_of_edge = ((nucleus - edge.weight_before) / edge.weight_each).ceil().clamp(min=0)
    left_by_top_p = (edge.weight_before + kept_of_edge * edge.weight_each).clamp(min=1)

    weights = weights * (weights >= params.min_p)
    left_by_all = torch.minimum(left_by_top_p, weights.sum())

    target = torch.where(params.temperature > 0, uniform * left_by_all, 0)
    drawn = _tie_at(keys, weights, target)
    index_in_tie = ((target - drawn.weight_before) / drawn.weight_each).floor()
    token = _nth_member(drawn.members, index_in_tie)
    return token.clamp(0, len(scores) - 1).long()[None]  # Even NaN scores must give an id that the next step can embed.


def top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `values.topk(count)`, but it sorts only the `count` rows with the highest peaks, which hold them all."""
    rows = _in_rows(values)
    if len(rows) <= count:
        return values.topk(count)
    row_ids = rows.amax(1).topk(count).indices
    top, indices = rows.index_select(0, row_ids).flatten().topk(count)
    row, lane = indices.int() // _LANES, indices.int() % _LANES
    return top, row_ids.int().gather(0, row.long()) * _LANES + lane


def _in_rows(values: Tensor) -> Tensor:
    """[vocabulary] to [rows, lanes], padded with minus infinity."""
    return F.pad(values, (0, -len(values) % _LANES), value=-math.inf).view(-1, _LANES)


def _sort_keys(scores: Tensor) -> Tensor:
    """Turn floats into integers that are in the same order, so that a search can go through their bits."""
    bits = scores.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    return torch.where(bits < 0, -magnitude, magnitude)


def _search(keys: Tensor, weights: Tensor, target: Tensor, lowest: int = -(2**31), bits: int = 32) -> Tensor:
    """Find the highest key for which the tokens with that key or a higher one weigh more than `target`.

    The keys lie within 2**bits of `lowest`. Each round settles the next few bits, by trying all their values at once.
    """
    digits = torch.arange(1, 2**_BITS_A_ROUND, dtype=torch.int32, device=keys.device)
    found = torch.full((), lowest, dtype=torch.int32, device=keys.device)
    for shift in reversed(range(0, bits, _BITS_A_ROUND)):
        candidates = found + digits * 2**shift  # In the first round the product wraps around, and the sum wraps back.
        weight_from_each = torch.where(keys >= candidates[:, None, None], weights, 0).sum((1, 2))
        found = found + (weight_from_each > target).sum(dtype=torch.int32) * 2**shift
    return found


def _tie_at(keys: Tensor, weights: Tensor, target: Tensor) -> _Tie:
    """Find where the cumulative weight passes `target`. If it never does, take the last tokens with any weight."""
    lowest_with_weight = torch.where(weights > 0, keys, keys.amax()).amin()
    key = torch.maximum(_search(keys, weights, target), lowest_with_weight)
    members = keys == key
    return _Tie(members, torch.where(members, weights, 0).amax(), torch.where(keys > key, weights, 0).sum())


def _nth_member(members: Tensor, index: Tensor) -> Tensor:
    """The id of the member at `index`, counting from the lowest id. An index out of range gives the nearest member."""
    ones, count = members.float(), members.numel()
    index = torch.minimum(index.clamp(min=0), ones.sum() - 1)
    # `_search` counts down from the highest key, so we negate the ids.
    negated_ids = -torch.arange(count, dtype=torch.int32, device=members.device).view(members.shape)
    return -_search(negated_ids, ones, index, lowest=-count, bits=count.bit_length())
