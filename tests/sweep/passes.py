"""One pass of the sweep: load a tiny model as the engine does, play a chat, and compare it with plain transformers."""

import os
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import replace

from tests.support import backends, tiny, views
from tests.support.loop import Loop
from tpuchat.engine.backends import detect
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.inspect import losses
from tpuchat.engine.loading import hf_config, load_plan, weights
from tpuchat.engine.runtime import twin
from tpuchat.engine.sharding.readback import read_back
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Notice
from tpuchat.protocol.options import EngineOptions

CONTEXT = 256
_LOGPROB_TOLERANCE = 0.002  # In nats, or where the logits spread over more than one, as a share of their spread.
_REPLY_TOKENS = 3
# These cast a layer's input to the dtype of its weight, so they round it even where the CPU computes in float32.
_CAST_TO_BFLOAT16 = """
    mamba mamba2 falcon_mamba deepseek_v32 glm_moe_dsa mistral_large4 dots3_note dots3_note_text inkling2_loop
""".split()  # noqa: SIM905


class Pass(Struct):
    device: str
    ranks: int
    compile: str
    padded: bool = False
    dtype: str = "float32"
    checks_views: bool = False  # Score, activations and attention, in place of a chat.


PASSES = {
    "cpu": Pass("cpu", 1, "never"),
    "padded": Pass("cpu", 1, "always", padded=True),
    "bfloat16": Pass("cpu", 1, "never", dtype="bfloat16"),
    "2-ranks": Pass("cpu", 2, "never"),
    "8-ranks": Pass("cpu", 8, "never"),
    "compiled": Pass("cpu", 1, "always"),
    "simulator": Pass("tpu", 1, "auto"),
    "simulator-2": Pass("tpu", 2, "auto"),
    "views": Pass("cpu", 1, "always", padded=True, checks_views=True),
    "views-2-ranks": Pass("cpu", 2, "never", checks_views=True),
    "views-simulator": Pass("tpu", 1, "auto", checks_views=True),
}


class Result(Struct):
    outcome: str  # static, fallback, refused, or one of FAULTS.
    detail: str = ""
    logits_were_compared: bool = False


FAULTS = ("wrong", "crash", "miscounted")


def run(folder, which):
    group = ControlGroup()
    hardware = detect.detect(which.device)
    backend = backend_for(hardware)
    if which.ranks > 1:
        group = backend.join_group()
        hardware = replace(hardware, tp_sizes=[1, which.ranks])  # More ranks than cores are only slow.
    backend.claim()
    try:
        options = EngineOptions(model=folder, dtype=which.dtype, context=CONTEXT, tp=which.ranks)
        prepared = load_plan.prepare(options, hardware)
        weights.require_loadable(prepared)
        events = []
        weights.check_sharding(prepared, group, events.append)
        model = weights.load_model(prepared, backend, lambda _: None)
    except Failure as failure:
        return Result("refused", failure.problem.cause.replace(folder, "It"))
    try:
        loop = Loop(model, backends.AsTpu() if which.padded else backend, which.compile, CONTEXT, group)
        if which.checks_views:
            return _check_views(loop, prepared)
        replies = _play(loop)
    except Failure as failure:
        if _plain_transformers_fails(prepared):
            return Result("refused", f"{failure.problem.cause}. Plain transformers fails in {which.dtype} too.")
        return Result("crash", failure.problem.cause)
    plan, loaded = prepared.plan, read_back(prepared.plan, model, loop.runner.cache.bytes if loop.runner else 0, group)

    # In a tiny random model, rounding to bfloat16 picks other experts and keys, so its logits cannot be compared.
    computes_in_float32 = which.dtype == "float32" or prepared.spec.widened
    is_exact = computes_in_float32 and not (prepared.spec.widened and prepared.config.model_type in _CAST_TO_BFLOAT16)
    if is_exact and group.is_rank_zero and (error := _largest_error(replies, prepared)) > _LOGPROB_TOLERANCE:
        return Result("wrong", f"A log-probability is {error:.3f} away from generate()'s.")
    if plan.weight_bytes_per_rank != loaded.weight_bytes_per_rank:
        return Result("miscounted", f"Weights: {plan.weight_bytes_per_rank} for {loaded.weight_bytes_per_rank}.")
    if loop.runner and plan.cache_bytes_per_rank != loaded.cache_bytes_per_rank:
        return Result("miscounted", f"Cache: {plan.cache_bytes_per_rank} for {loaded.cache_bytes_per_rank}.")
    notices = [event.text for event in events if isinstance(event, Notice)]
    notices += loop.notices + [f"It compiled {one.shape} mid-chat." for one in loop.compiles if one.unexpected]
    return Result("static" if loop.runner else "fallback", " ".join(notices), is_exact)


def _play(loop):
    """Start a chat, append more than a chunk, regenerate, and edit."""

    def reply(prompt):
        return loop.reply(prompt, _REPLY_TOKENS, logprobs=20)

    def ids(count, seed):
        return [max(id, 7) for id in tiny.ids(count, seed)]

    first = reply(ids(13, 0))
    second = first.prompt_token_ids + first.token_ids + ids(125, 1)
    return [first, reply(second), reply(second), reply(second[:30] + ids(22, 2))]


def _check_views(loop, prepared):
    ids = [max(id, 7) for id in tiny.ids(35)]
    model = _plain_model(hf_config.auto_class(prepared.config, prepared.source.name), prepared.source.folder, "float32")
    try:
        views.losses(model, ids)  # This is only to learn whether it can run on text alone.
    except ValueError as error:
        return Result("refused", f"Plain transformers cannot score a text with it: {error}")
    with mock.patch.object(losses, "_ROWS_AT_ONCE", 16):  # So that even this short text takes several parts.
        found = loop.views(ids)
    errors = views.largest_errors(model, ids, *found)
    if wrong := {name: round(error, 4) for name, error in errors.items() if error > _LOGPROB_TOLERANCE}:
        return Result("wrong", str(wrong))
    missing = [] if found[1].layers else ["It has no list of layers."]
    missing += [] if found[2] else ["It gives no attention."]
    slower = [notice for notice in loop.notices if notice.startswith("Scoring")]
    return Result("static" if loop.runner else "fallback", " ".join(missing + slower), logits_were_compared=True)


def _plain_transformers_fails(prepared):
    auto_class = hf_config.auto_class(prepared.config, prepared.source.name)
    model = auto_class.from_pretrained(prepared.source.folder, dtype=prepared.plan.dtype)
    try:
        twin.generated_logits(model, [9, 10, 11], [12])
    except RuntimeError:
        return True
    return False


def _largest_error(replies, prepared):
    """How far our log-probabilities, and our choice of token, are from those of generate() after the same tokens."""
    folder, auto_class = prepared.source.folder, hf_config.auto_class(prepared.config, prepared.source.name)
    model, errors = _plain_model(auto_class, folder, prepared.plan.dtype), []
    for reply in replies:
        expected = _expected_logprobs(model, tuple(reply.prompt_token_ids), tuple(reply.token_ids))
        for row, ours in zip(expected, reply.logprobs, strict=True):
            gaps = [row.max() - row[ours.id], *(abs(row[one.id] - one.logprob) for one in ours.top)]
            errors += [gap / row.std().clamp(min=1) for gap in gaps]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


@cache
def _expected_logprobs(model, prompt, reply):
    return twin.generated_logits(model, list(prompt), list(reply[:-1])).log_softmax(-1)


@cache
def _plain_model(auto_class, folder, dtype):
    """It computes in float32, from weights that were rounded to `dtype`."""
    return auto_class.from_pretrained(folder, dtype=dtype).float().eval()


def main(folder, name, result_path):
    """Run one pass in this process, which may be one rank of several."""
    torch.set_grad_enabled(False)
    result = run(folder, PASSES[name])
    if os.environ.get("RANK", "0") == "0":
        Path(result_path).write_bytes(msgspec.json.encode(result))
    os._exit(0)


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []
    main(*arguments)
