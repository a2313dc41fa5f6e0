"""The size of each layer's output for a prompt, and the first module whose output is not a number."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tpuchat.engine.decoder_layers import decoder_layers
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.non_finite import first_non_finite_weight
from tpuchat.engine.shards import local
from tpuchat.protocol.queries import Activations, LayerActivation, NonFinite

_KINDS: tuple[Literal["NaN", "infinity"], ...] = ("NaN", "infinity")


class _FirstSeen(NamedTuple):
    """Where one rank first met a value that is not finite, as numbers that the ranks can exchange."""

    order: float  # How many modules had been entered or left by then.
    module: int = 0  # Its index in `model.modules()`.
    kind: int = 0  # Its index in `_KINDS`.


def measure(model: Any, ids: list[int], padded_length: int, group: ControlGroup) -> Activations:
    """Every rank calls this. The tensors are measured on the host, which compiles nothing and cannot overflow."""
    # Pad with the last token, since any other might be the very one whose embedding holds a NaN.
    input_ids = torch.tensor([ids + ids[-1:] * (padded_length - len(ids))]).to(model.device)
    # This is a position and not a count of logits, with which Gemma 4 would skip the other tokens in some layers.
    last = torch.tensor([len(ids) - 1]).to(model.device)
    forward = partial(model, input_ids=input_ids, use_cache=False, logits_to_keep=last)
    names, blocks = {module: name for name, module in model.named_modules()}, layers_of(model)
    layers: list[LayerActivation] = []

    def record(block: nn.Module, _: Any, output: Any) -> None:
        if (hidden := _first_tensor(output)) is not None:
            layers.append(_layer_stats(len(layers), names[block], _by_token(hidden, padded_length)[: len(ids)]))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(record))
        logits = forward().logits.cpu()
    if group.all_true(bool(logits.isfinite().all()) and all(layer.norm is not None for layer in layers)):
        return Activations(layers, None)
    # A layer with a finite output is not the cause, even if it holds an infinity on the way, as a mask does.
    finite = {layer.name for layer in layers if layer.norm is not None}
    skipped = {module for block in blocks if names[block] in finite for module in block.modules()}
    return Activations(layers, _first_non_finite(model, forward, skipped, group))


def layers_of(model: Any) -> list[nn.Module]:
    """Return the decoder layers. If the config's count matches no list of modules, take the largest list."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    largest = max(lists, key=lambda one: sum(weight.numel() for weight in one.parameters()), default=nn.ModuleList())
    return list(decoder_layers(model) or largest)


def _layer_stats(index: int, name: str, hidden: Tensor) -> LayerActivation:
    if not hidden.isfinite().all():
        return LayerActivation(index, name, None, None, None)
    largest, position = hidden.abs().amax(-1).max(0)
    return LayerActivation(index, name, float(hidden.norm(dim=-1).mean()), float(largest), int(position))


def _by_token(hidden: Tensor, tokens: int) -> Tensor:
    """Return [tokens, values]. A model may have several residual streams, or put a prompt of its own first."""
    axis = next((axis for axis in (1, 2, 0) if axis < hidden.ndim - 1 and hidden.shape[axis] == tokens), 1)
    return hidden.movedim(axis, 0).flatten(1)[-tokens:].double()


def _first_non_finite(
    model: Any, forward: Callable[[], Any], skipped: set[nn.Module], group: ControlGroup
) -> NonFinite | None:
    """Run the pass again, and look at what enters and leaves each module."""
    modules = list(model.named_modules())
    running: list[int] = []
    first, order = _FirstSeen(torch.inf), 0

    def look(value: Any, module: nn.Module, blamed: int) -> None:
        nonlocal first, order
        order += 1
        if first.order > order and module not in skipped:
            tensor = _first_tensor(value)
            if tensor is not None and not tensor.isfinite().all():
                first = _FirstSeen(order, blamed, _KINDS.index("NaN" if tensor.isnan().any() else "infinity"))

    def enter(index: int, module: nn.Module, arguments: Any) -> None:
        if running:  # A bad input that no module gave was computed by the caller, as in attention's softmax.
            look(arguments, module, blamed=running[-1])
        running.append(index)

    def leave(module: nn.Module, _: Any, output: Any) -> None:
        look(output, module, blamed=running.pop())

    with ExitStack() as stack:
        for index, (_, module) in enumerate(modules):
            stack.enter_context(module.register_forward_pre_hook(partial(enter, index), prepend=True))
            # It goes first, so that it sees this rank's own output before a parallel style sums those of all ranks.
            stack.enter_context(module.register_forward_hook(leave, prepend=True))
        forward()
    seen_at, blamed, kind = min(group.gather(list(first)))
    if seen_at == torch.inf:
        return None
    name, module = modules[int(blamed)]
    weight = first_non_finite_weight(module, group)
    return NonFinite(name or type(model).__name__, _KINDS[int(kind)], weight and f"{name}.{weight}".lstrip("."))


def _first_tensor(value: Any) -> Tensor | None:
    """A module's main input or output, on the host."""
    if isinstance(value, dict):  # transformers' output classes are dicts.
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        value = value[0] if value else None
    return local(value).cpu() if isinstance(value, Tensor) and value.is_floating_point() else None
