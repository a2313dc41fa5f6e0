"""A group's decode step as one TPU program, where by default each collective would cut it in three.

Ranks that ran different programs around a collective would deadlock or corrupt memory. So before the fused program
first runs, the ranks compare the fingerprints of what each has compiled.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tpuchat.engine.backends.base import Policy
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.runtime.model_runner import Shape, StaticDecoder


class _ProgramsDiffer(Exception):
    pass


def rehearse_fused(
    decoder: StaticDecoder, shape: Shape, model: Any, policy: Policy, group: ControlGroup
) -> Tensor | None:
    """None, on every rank, if their programs are not all the same."""
    verdicts: list[bool] = []

    def compare(debug: Any) -> None:
        with unset_fake_temporarily():
            prints = group.gather(list(_fingerprint(debug)))
        verdicts.append(all(one == prints[0] for one in prints))
        if not verdicts[-1]:
            raise _ProgramsDiffer

    # Not serializable: a graph from the cache would come without its fingerprint. XLA's own cache still applies.
    options = {"debug_callback": compare, "serializable": False}
    fused = policy.compile(torch.tpu.distributed.spmd_safe(decoder.step), options=options)  # type: ignore[attr-defined]
    embedding = model.get_input_embeddings()
    tables = [module for module in model.get_decoder().modules() if isinstance(module, nn.Embedding)]
    # A sharded embedding bakes each rank's share of the vocabulary into its program, so it runs apart.
    apart = hasattr(embedding.weight, "to_local") and tables == [embedding]

    @policy.compile
    def embed(packed: Tensor) -> Any:
        return embedding(packed[None, 2:]).clone()

    def step(packed: Tensor, span: int, every_token: bool) -> tuple[Tensor, ...]:
        logits: tuple[Tensor, ...] = fused(packed, span, every_token, embed(packed) if apart else None)
        return logits

    try:
        return decoder.rehearse(shape, step)
    except Exception:  # Dynamo wraps what a backend raises.
        if all(verdicts):
            raise
        return None


def _fingerprint(debug: Any) -> bytes:
    prints = [executable.fingerprint() for executable in debug.compiled_executables]
    if not (prints and all(prints)):
        raise RuntimeError("torch_tpu gave no fingerprint for the decode step")
    return hashlib.sha256(repr(prints).encode()).digest()
