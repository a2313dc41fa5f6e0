"""Finds tensors whose values are far out of line. A tensor's peers are those of the same name in the other layers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from tpuchat.engine.inspect.check import roles
from tpuchat.engine.inspect.check.measure import ValueStats
from tpuchat.engine.sharding.model_spec import wildcard

# In SmolLM2 and distilgpt2, a matrix's RMS is at most 2 times above its peers' and 4 times below, a norm's at most 4
# times above, and no value is more than 160 times its matrix's RMS.
_LARGER_THAN_PEERS = 10
_SMALLER_THAN_PEERS = 30
_UNLIKE_ALL_MATRICES = 50
_NORM_LARGER_THAN_PEERS = 100
_LARGEST_NORM_RMS = 500
_SPIKE = 500
_TIE_BREAK = 3
FLOAT16_MAX = 65504
_NOT_A_PLAIN_MATRIX = re.compile(r"lora_|norm|conv")


def describe(weights: list[ValueStats]) -> Iterator[str]:
    """Yield a phrase for each outlying tensor."""
    by_pattern = defaultdict(list)
    for one in weights:
        is_dead = not one.rms or (one.is_matrix and one.low == one.high)
        if one.dtype.is_floating_point and not is_dead:
            by_pattern[wildcard(one.name)].append(one)
    plain = [one.rms for peers in by_pattern.values() for one in peers if _is_plain_matrix(one)]
    overall = median(plain) if plain else None
    for peers in by_pattern.values():
        middle = median(one.rms for one in peers)
        for index, one in enumerate(peers):
            to_overall = one.rms / overall if overall and _is_plain_matrix(one) else None
            if len(peers) == 1:
                how = _unlike_all_matrices(one, to_overall)
            elif len(peers) == 2:
                how = _unlike_its_twin(one, peers[1 - index], to_overall)
            else:
                how = _unlike_peers(one, one.rms / middle)
            if how := _spike(one) or how or _too_large(one):
                yield f"{one.name} {how}"


def _is_plain_matrix(one: ValueStats) -> bool:
    """Whether this is a linear layer's or an embedding's own weight, all of which have values of a similar size."""
    is_unquantized_weight = one.name.endswith((".weight", "_proj")) and one.dtype.itemsize > 1
    return one.is_matrix and is_unquantized_weight and not _NOT_A_PLAIN_MATRIX.search(one.name)


def _spike(one: ValueStats) -> str:
    is_judged = one.is_matrix and one.dtype.itemsize > 1 and not roles.SCALE.search(one.name)
    if is_judged and 0 < _SPIKE * one.typical < one.peak:
        return f"has a value of {one.peak:.3g}, where most are under {one.typical:.2g}"
    return ""


def _unlike_peers(one: ValueStats, ratio: float) -> str:
    if one.is_matrix:
        is_outlying = not 1 / _SMALLER_THAN_PEERS < ratio < _LARGER_THAN_PEERS
    else:  # Biases differ too much between the layers of a healthy model.
        is_outlying = one.is_norm and ratio > _NORM_LARGER_THAN_PEERS and one.rms > 1
    return f"is {_times(ratio)} than in other layers (RMS {one.rms:.3g})" if is_outlying else ""


def _unlike_its_twin(one: ValueStats, twin: ValueStats, to_overall: float | None) -> str:
    """Of just two peers, blame the one that is also unlike the other matrices. With no such guide, blame the larger."""
    is_to_blame = one.rms > twin.rms if to_overall is None else not 1 / _TIE_BREAK < to_overall < _TIE_BREAK
    return _unlike_peers(one, one.rms / twin.rms) if is_to_blame else ""


def _unlike_all_matrices(one: ValueStats, ratio: float | None) -> str:
    if ratio is None or 1 / _UNLIKE_ALL_MATRICES < ratio < _UNLIKE_ALL_MATRICES:
        return ""
    return f"is {_times(ratio)} than the other matrices (RMS {one.rms:.3g})"


def _too_large(one: ValueStats) -> str:
    overflows = one.peak > FLOAT16_MAX and not roles.SCALE.search(one.name)
    return f"has values up to {one.peak:.3g}" if overflows or (one.is_norm and one.rms > _LARGEST_NORM_RMS) else ""


def _times(ratio: float) -> str:
    factor = max(ratio, 1 / ratio)
    return f"{factor:{',.0f' if factor < 1e6 else '.0e'}} times {'larger' if ratio > 1 else 'smaller'}"
