"""Each token's loss in a window, computed so that the logits never leave the device, nor exist all at once."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS_AT_ONCE = 256  # With 150,000 tokens in the vocabulary, this many rows of float32 logits take 150 MiB.
_KEPT_ROWS = 8  # At least as many as the self-check compares.


class Inputs(NamedTuple):
    ids: Tensor  # [1, tokens]
    rows: Tensor  # [rows], the positions after which to predict.
    wanted: Tensor  # [rows, wanted], the tokens whose logprobs to report. The first is the one that came next.


class Outputs(NamedTuple):
    wanted_logprobs: Tensor  # [rows, wanted]
    top_logprobs: Tensor  # [rows, top], in descending order.
    top_ids: Tensor  # [rows, top]
    first_logits: Tensor  # [_KEPT_ROWS, vocabulary]. They are fetched only to check a compiled program.


def predict(model: Any, inputs: Inputs, top: int) -> Outputs:
    """Run one forward pass with no cache."""
    chunks = zip(_logits(model, inputs), inputs.wanted.split(_ROWS_AT_ONCE), strict=True)
    parts = [summarize(logits, wanted, top) for logits, wanted in chunks]
    return Outputs(
        wanted_logprobs=torch.cat([part.wanted_logprobs for part in parts]),
        top_logprobs=torch.cat([part.top_logprobs for part in parts]),
        top_ids=torch.cat([part.top_ids for part in parts]),
        first_logits=parts[0].first_logits,
    )


def summarize(logits: Tensor, wanted: Tensor, top: int) -> Outputs:
    """Reduce logits [rows, vocabulary] to the few numbers that leave the device."""
    logprobs = logits.float().log_softmax(-1)
    return Outputs(logprobs.gather(1, wanted), *_top(logprobs, top), logits[:_KEPT_ROWS].clone())


def kl_over_top_tokens(reference: Tensor, logprobs: Tensor) -> Tensor:
    """KL(reference ‖ model) for each row of logprobs [rows, top], with all other tokens as one more outcome.

    Merging outcomes can only lower a KL divergence, so this is a lower bound of the one over the whole vocabulary.
    """

    def with_the_rest(top: Tensor) -> Tensor:
        rest = (1 - top.double().exp().sum(-1, keepdim=True)).clamp(min=1e-7)  # That is float32's precision.
        return torch.cat([top.double(), rest.log()], -1)

    p, q = with_the_rest(reference), with_the_rest(logprobs)
    return torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(-1).clamp(min=0)


def _logits(model: Any, inputs: Inputs) -> Iterator[Tensor]:
    """Yield the logits a few rows at a time. The model's own forward makes each part, with any scaling or capping."""
    decoder = model.get_decoder()
    has_separate_head = model.get_output_embeddings() not in {None, *decoder.modules()}
    if not (has_separate_head and "logits_to_keep" in inspect.signature(model.forward).parameters):
        logits = model(input_ids=inputs.ids, use_cache=False).logits[0]
        yield from (logits.index_select(0, rows) for rows in inputs.rows.split(_ROWS_AT_ONCE))
        return
    with _running_only_once(decoder):
        for rows in inputs.rows.split(_ROWS_AT_ONCE):
            yield model(input_ids=inputs.ids, use_cache=False, logits_to_keep=rows).logits[0]


@contextmanager
def _running_only_once(decoder: Any) -> Iterator[None]:
    """Make the decoder answer every call with the output of its first."""
    forward, replaced = decoder.forward, vars(decoder).get("forward")
    outputs: list[Any] = []

    def once(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            if "logits_to_keep" in kwargs:  # The output has to serve the rows of every call.
                kwargs["logits_to_keep"] = 0
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    decoder.forward = once
    try:
        yield
    finally:
        del decoder.forward
        if replaced:
            decoder.forward = replaced


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `values.topk(count)`, which on a TPU sorts whole rows. This sorts only the groups with the highest peaks."""
    if count == 1:
        return values.amax(-1, keepdim=True), values.argmax(-1, keepdim=True)
    size = math.isqrt(values.shape[1] // count)
    if size < 2:
        return values.topk(min(count, values.shape[1]))
    groups = F.pad(values, (0, -values.shape[1] % size), value=-math.inf).unflatten(1, (-1, size))
    best_groups = groups.amax(-1).topk(count).indices
    ids = (best_groups[..., None] * size + torch.arange(size, device=values.device)).flatten(1)
    top, places = groups.flatten(1).gather(1, ids).topk(count)
    return top, ids.gather(1, places)
