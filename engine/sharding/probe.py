"""Running a model on the meta device, to see what its modules do.

Configs name their sizes in many ways, and modules have many names. What a module hands to transformers' attention and
experts functions, and what it puts in the cache, is the same everywhere.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tpuchat.engine.backends.overriding import overridden
from tpuchat.engine.runtime.cache_layout import CacheTensor, fill_example_cache

log = logging.getLogger(__name__)


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


@dataclass
class Probe:
    """What happened while a model read some text."""

    called: set[nn.Module] = field(default_factory=set)
    heads: dict[nn.Module, Heads] = field(default_factory=dict)  # Of each attention module.
    experts_chosen: dict[nn.Module, int] = field(default_factory=dict)  # For each token, by each module of experts.
    cache: list[CacheTensor] = field(default_factory=list)

    def read_directly(self) -> set[nn.Module]:
        """The linear layers and embeddings that were not called although their parent was.

        The parent may multiply by such a layer's weight itself, as Mamba does with dt_proj.
        """
        children = {child for parent in self.called for child in parent.children()}
        return {child for child in children - self.called if isinstance(child, nn.Linear | nn.Embedding)}


def run(model: Any) -> Probe | None:
    """Returns None if the model needs real data, or does not take transformers' cache."""
    probe = Probe()

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        batch, heads, tokens, size = query.shape
        probe.heads[module] = Heads(heads, key.shape[1], size)
        return query.new_empty(batch, tokens, heads, value.shape[-1]), None

    def mix_experts(module: nn.Module, hidden: Tensor, top_k_index: Tensor, *_: Any, **__: Any) -> Tensor:
        probe.experts_chosen[module] = top_k_index.shape[-1]
        return hidden

    config = model.config.get_text_config()
    try:
        with (
            overridden(ALL_ATTENTION_FUNCTIONS, config._attn_implementation, attend),
            overridden(ALL_EXPERTS_FUNCTIONS, config._experts_implementation, mix_experts),
            _noting_calls(model, probe.called),
            _RememberingShapes(),
            torch.no_grad(),
        ):
            probe.cache = fill_example_cache(model, [0])[0].layout()
    except Exception:  # Any model's code runs here.
        log.info("The model cannot run on the meta device", exc_info=True)
        return None
    return probe if probe.cache else None


@contextmanager
def _noting_calls(model: nn.Module, called: set[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        yield


class _RememberingShapes(TorchDispatchMode):
    """Works out each operation's result once, since the meta device is slow and most layers repeat the same ones.

    It also reads any single value as zero, where the meta device would refuse.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results: dict[str, Tensor] = {}

    def __torch_dispatch__(self, op: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if op.is_view or op._schema.is_mutable or not (args and getattr(args[0], "is_meta", False)):
            return op(*args, **kwargs)
        key = repr((op, [_signature(one) for one in (*args, *kwargs.items())]))
        if (known := self._results.get(key)) is not None:
            return torch.empty_strided(known.shape, known.stride(), dtype=known.dtype, device="meta")
        if isinstance(result := op(*args, **kwargs), Tensor):
            self._results[key] = result.detach()
        return result


def _signature(argument: Any) -> object:
    if isinstance(argument, list | tuple):
        return [_signature(one) for one in argument]
    return (argument.shape, argument.stride(), argument.dtype) if isinstance(argument, Tensor) else argument
