"""Judges the values of the weights: NaNs, infinities, and tensors that are dead or far out of line."""

import math
from collections.abc import Iterator

import torch

from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check import outliers, roles
from tpuchat.engine.inspect.check.measure import ValueStats
from tpuchat.engine.inspect.check.reporting import collect
from tpuchat.text import count, listing, plural

_DEAD_ROW_SHARE = 0.25  # An embedding's padding rows are fewer than this.
_USE_ANOTHER = "Use another checkpoint. If training diverged, resume with a lower learning rate or gradient clipping."


def check(measured: list[ValueStats], is_tied: bool) -> list[Finding]:
    """`is_tied` says that the config ties the output layer to the embedding."""
    elements = sum(one.elements for one in measured)
    if_none = f"{count(elements)} in {plural(len(measured), 'tensor')}, with none NaN, infinite, dead or outlying."
    return collect("values", _faults(measured, is_tied), if_none)


def _faults(measured: list[ValueStats], is_tied: bool) -> Iterator[Finding]:
    if nans := [f"{one.name} ({one.nans:,} of {one.elements:,})" for one in measured if one.nans]:
        yield Finding("error", "values", f"NaN in {plural(len(nans), 'tensor')}: {listing(nans)}.", _USE_ANOTHER)
    learned = [one for one in measured if not roles.NOT_LEARNED.search(one.name)]
    if infinite := [one for one in learned if one.infinities]:
        names = [f"{one.name} ({one.infinities:,} of {one.elements:,})" for one in infinite]
        overflowed = f"If it was converted to float16, which ends at {outliers.FLOAT16_MAX:,}, use bfloat16 instead."
        fix = f"{_USE_ANOTHER} {overflowed}" if infinite[0].dtype == torch.float16 else _USE_ANOTHER
        yield Finding("error", "values", f"Infinities in {plural(len(names), 'tensor')}: {listing(names)}.", fix)
    weights = [one for one in learned if not (one.nans or one.infinities)]
    yield from _dead(weights)
    if outlying := list(outliers.describe(weights)):
        message = f"{plural(len(outlying), 'outlying tensor')}: {listing(outlying, '; ')}."
        yield Finding("warning", "values", message, "See whether the base model has this too: tpuchat check BASE")
    if is_tied:
        yield from _untied(weights)


def _dead(weights: list[ValueStats]) -> Iterator[Finding]:
    matrices = [one for one in weights if one.is_matrix and not _may_be_constant(one)]
    ups = [one for one in matrices if roles.LORA_UP.search(one.name)]
    if ups and not any(one.peak for one in ups):
        message = "The adapter is dead: every lora_B is still all zeros, so it changes nothing."
        fix = "Use a later checkpoint, or check that the optimizer was given the adapter's weights."
        yield Finding("warning", "values", message, fix)
        matrices = [one for one in matrices if not roles.LORA_UP.search(one.name)]
    if dead := [one for one in matrices if one.low == one.high] + _dead_norms(weights):
        names = [f"{one.name} (all {f'{one.low:.3g}' if one.peak else 'zeros'})" for one in dead]
        is_fatal = 2 * len(dead) > len(matrices) or any(map(_is_outer_layer, dead))
        message = f"{plural(len(dead), 'dead tensor')}: {listing(names)}."
        fix = "Check that they were loaded, trained and gathered from every rank, and save the model again."
        yield Finding("error" if is_fatal else "warning", "values", message, fix)
    if partly := [f"{one.name} ({one.zero_rows:,} of {one.shape[0]:,})" for one in matrices if _is_partly_dead(one)]:
        fix = "Unless you pruned them, a rank's shard or a part of the file was never written. Save the model again."
        yield Finding("warning", "values", f"Dead rows or experts, which are all zeros, in {listing(partly)}.", fix)


def _may_be_constant(one: ValueStats) -> bool:
    is_usable_scale = bool(one.peak and roles.SCALE.search(one.name))
    is_table = one.dtype in (torch.int64, torch.bool) or bool(roles.QUANTIZER_TABLE.search(one.name))
    return is_usable_scale or is_table or bool(roles.BIAS.search(one.name) or roles.NORM.search(one.name))


def _dead_norms(weights: list[ValueStats]) -> list[ValueStats]:
    """Some norms multiply by 1 + weight and start at zero, so a norm of zeros counts only if it is the exception."""
    norms = [one for one in weights if one.is_norm]
    zeros = [one for one in norms if not one.peak]
    return zeros if 2 * len(zeros) < len(norms) else []


def _is_outer_layer(one: ValueStats) -> bool:
    return bool(roles.EMBEDDING.search(one.name) or roles.OUTPUT_LAYER.search(one.name))


def _is_partly_dead(one: ValueStats) -> bool:
    is_stack_of_experts = len(one.shape) > 2 and "expert" in one.name
    return 0 < one.zero_rows < one.shape[0] and (is_stack_of_experts or one.zero_rows >= _DEAD_ROW_SHARE * one.shape[0])


def _untied(weights: list[ValueStats]) -> Iterator[Finding]:
    for head in (one for one in weights if roles.OUTPUT_LAYER.search(one.name)):
        embeddings = [one for one in weights if roles.EMBEDDING.search(one.name) and one.shape == head.shape]
        if embeddings and not any(math.isclose(one.rms, head.rms) for one in embeddings):
            message = f"The config ties {head.name} to the embedding, but the files hold other values for it."
            fix = "If it was trained apart, set tie_word_embeddings to false in config.json."
            yield Finding("warning", "values", message, fix)
