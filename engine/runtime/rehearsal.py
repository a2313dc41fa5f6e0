"""Rehearsing the static loop on a model's tiny twin, with plain generate() as the truth.

The twin's chat runs in several chunks, wraps its rings, and is edited. It is all in float32, so almost no error is
forgiven. This shows that the loop suits the model's code. `self_check` then shows that each compiled program, with the
real weights, agrees with that code.
"""

import logging
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Program, Shape
from tpuchat.engine.runtime import twin
from tpuchat.engine.runtime.cache_layout import ExampleCache, fill_example_cache
from tpuchat.engine.runtime.kv_cache import KVCache
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.self_check import relative_errors
from tpuchat.engine.runtime.span_cache import empty_layers
from tpuchat.engine.runtime.support import UnsupportedModel, freeze_rope
from tpuchat.errors import summarize

log = logging.getLogger(__name__)
TOLERANCE = 0.001
_CONTEXT, _SLACK, _CHUNK = 128, 24, 8
_TURNS = (21, 50)  # The lengths of two prompts, of which the second is longer than a ring.
_REPLY_TOKENS = 3


class Verdict(Struct, frozen=True):
    """What the rehearsal found. Each fault is worded to follow "because" in a notice."""

    has_twin: bool = True
    fast_path_fault: str | None = None  # The loop is right only without the fast path.
    chunk_fault: str | None = None  # It is right only if a prompt is read one token at a time.
    loop_fault: str | None = None  # It is not right in any way.


_PASSED = Verdict()
_verdicts: dict[object, Verdict] = {}  # A change of adapter warms the same kind of model up again.


def rehearse(model: Any, backend: Backend) -> Verdict:
    """Find out whether, and how, the static loop can serve this kind of model."""
    key = type(model), repr(model.config.to_dict()), type(backend)
    if key not in _verdicts:
        verdict = _rehearse(model, backend, seed=0)
        if verdict.has_twin and verdict != _PASSED:  # Rounding may flip a close choice of expert, but hardly twice.
            verdict = _rehearse(model, backend, seed=1)
        _verdicts[key] = verdict
    return _verdicts[key]


def _rehearse(model: Any, backend: Backend, seed: int) -> Verdict:
    def generate(tiny: Any) -> Tensor:
        ids = twin.ordinary_ids(tiny, _TURNS[-1] + _REPLY_TOKENS)
        return torch.cat([twin.generated_logits(tiny, ids[:end], ids[end : end + _REPLY_TOKENS]) for end in _TURNS])

    if (built := twin.build(model.config, type(model), generate, seed=seed)) is None:
        return Verdict(has_twin=False)
    tiny, truth = built
    freeze_rope(tiny)
    find_fault = partial(_find_fault, tiny, backend, twin.ordinary_ids(tiny, _TURNS[-1] + _REPLY_TOKENS), truth)

    if not (first_fault := find_fault(fast_path=True, chunks=True)):
        return _PASSED
    if not (fault := find_fault(fast_path=False, chunks=True)):
        return Verdict(fast_path_fault=first_fault)
    if not (fault_without_chunks := find_fault(fast_path=True, chunks=False)):
        return Verdict(chunk_fault=fault)
    if not find_fault(fast_path=False, chunks=False):
        return Verdict(fast_path_fault=fault_without_chunks, chunk_fault=fault)
    return Verdict(loop_fault=fault)


def _find_fault(
    tiny: Any, backend: Backend, ids: list[int], truth: Tensor, fast_path: bool, chunks: bool
) -> str | None:
    stand_in = backend.stand_in_on_cpu()
    try:
        runner = _runner(tiny, stand_in, chunks, backend if fast_path else None)
        error = float(relative_errors(_play(runner, ids), truth).max())
    except UnsupportedModel as reason:
        return str(reason)
    except Exception as failure:  # Any model's code runs here.
        log.info("The loop failed on the twin", exc_info=failure)
        if ExampleCache.__name__ in str(failure):
            return "it needs a cache class of its own"
        return f"a step failed on a tiny copy of the model ({summarize(failure, 200)})"
    finally:
        stand_in.restore_model(tiny)
    return (
        None
        if error <= TOLERANCE
        else f"on a tiny copy of the model, the logits were {error:.1%} away from generate()'s"
    )


def _runner(tiny: Any, stand_in: Backend, chunks: bool, with_fast_path_of: Backend | None) -> ModelRunner:
    example, logits = fill_example_cache(tiny, twin.ordinary_ids(tiny, 2))
    cache = KVCache(empty_layers(tiny.config, _CONTEXT, _SLACK), example, stand_in, _CONTEXT)
    stand_in.prepare_model(tiny, cache.for_model)
    runner = ModelRunner(tiny, cache, stand_in, _CONTEXT, logits.shape[-1], reads_chunks=chunks)

    def program(shape: Shape) -> Program:
        eager = runner.builder.eager_program(shape)

        def run() -> tuple[Tensor, ...]:
            with with_fast_path_of.fast_path_changes(tiny, shape) if with_fast_path_of else nullcontext():
                return eager()

        return run

    shapes = [Shape("decode", 1, _TURNS[0] + _REPLY_TOKENS), Shape("decode", 1, _CONTEXT)]
    shapes += [Shape("prefill", _CHUNK, _CONTEXT)] if stand_in.prefill_chunks else []
    shapes += [Shape("verify", 2 + _REPLY_TOKENS, _CONTEXT)] if runner.draft_tokens else []
    runner.programs = {shape: program(shape) for shape in shapes}
    return runner


def _play(runner: ModelRunner, ids: list[int]) -> Tensor:
    """Return the logits after each prompt and each token of its reply. The second prompt is an edit of another."""
    first, second = (end - 1 for end in _TURNS)  # The last token of a prompt goes through a decode step.
    _read(runner, ids[:first])
    rows = [runner.decode(token).logits.clone() for token in ids[first : first + 1 + _REPLY_TOKENS]]
    _read(runner, ids[: second - _CHUNK])
    _read(runner, ids[: second - _CHUNK] + ids[:_CHUNK])
    _read(runner, ids[:second])
    if shape := runner.verify_shape():
        return torch.stack([*rows, *runner.verify(shape, ids[second:]).logits])
    return torch.stack(rows + [runner.decode(token).logits.clone() for token in ids[second:]])


def _read(runner: ModelRunner, prompt: list[int]) -> None:
    """Feed a prompt in pieces that are shorter than a ring's slack, as the real chunks are."""
    runner.cache.keep_prefix_of(prompt)
    while (done := len(runner.cache.tokens)) < len(prompt):
        piece = prompt[: done + 2 * _CHUNK]
        for _ in runner.prefill(piece, checkpoint_at=len(piece)):
            pass
