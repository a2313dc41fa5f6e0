"""A step whose compiled layers run from tapes, once that has been seen to give the same logits."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpuchat.engine.backends.cpu.graph_capture import Tape

log = logging.getLogger(__name__)
RunLayer = Callable[..., Any]
_recording: list[Tape] = []  # The tape that compiled code is to write to, if any.


@cache
def recordable(backend: str) -> Callable[..., Any]:
    """A tape can start only beneath Dynamo, which would otherwise take it for a reason to recompile."""

    def compile_graph(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        # The arithmetic that matters is in other kernels, and Inductor's vector headers take 15 s to compile.
        with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
            compiled = torch._dynamo.lookup_backend(backend)(graph, examples)

        def run(*arguments: Tensor) -> Any:
            with _recording[0].recording() if _recording else nullcontext():
                return compiled(*arguments)

        return run

    return compile_graph


class _Recorded(NamedTuple):
    inputs: list[Any]
    tape: Tape
    output: Any


class Replayed:
    def __init__(self, step_through: Callable[..., tuple[Tensor, ...]], run_compiled: RunLayer) -> None:
        self._step_through, self._run_compiled = step_through, run_compiled
        self._recorded: dict[nn.Module, _Recorded] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}  # While recording: each tensor met, and the tapes' own.
        self._filled: dict[int, Tensor] = {}  # What each recorded input has been given in this step.
        self._run: RunLayer | None = None

    def __call__(self, packed: Tensor, span: int, every_token: bool) -> tuple[Tensor, ...]:
        self._run = self._run or self._choose(packed, span, every_token)
        self._filled.clear()
        return self._step_through(self._run, packed, span, every_token)

    def _choose(self, packed: Tensor, *rest: Any) -> RunLayer:
        """Record with other tokens than the check has, so that a call that the tape missed shows."""
        other = torch.cat([packed[:2], packed[2:] + 7])
        expected = self._step_through(self._run_compiled, packed, *rest)
        self._step_through(self._record, other, *rest)
        repeatable = all(recorded.tape.repeatable for recorded in self._recorded.values())
        if repeatable and all(map(torch.equal, expected, self._step_through(self._replay, packed, *rest))):
            return self._replay
        log.info("The compiled layers cannot be replayed, so they run through Dynamo")
        self._recorded.clear()
        return self._run_compiled

    def _record(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(self._own, args)), {name: self._own(value) for name, value in kwargs.items()}
        _recording.append(tape := Tape())
        try:
            output = self._run_compiled(layer, *args, **kwargs)
        finally:
            _recording.clear()
        inputs = _flat(args, kwargs)
        # Anything else, such as a dict that layers share, could hold tensors that the tape is never given.
        simple = (Tensor, bool, int, float, str, type(None))
        opaque = [one for one in inputs if not isinstance(one, simple) and not hasattr(one, "get_seq_length")]
        tape.repeatable &= not opaque and layer not in self._recorded
        self._recorded[layer] = _Recorded(inputs, tape, output)
        self._copies |= {id(one): (one, one) for one in _flat((output,), {})}
        return output

    def _own(self, value: Any) -> Any:
        """A replay writes over its inputs, so none may be a view of something that the model keeps."""
        if type(value) is tuple:
            return tuple(map(self._own, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, value.new_empty_strided(value.shape, value.stride()).copy_(value))
        return self._copies[id(value)][1]

    def _replay(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorded, filled = self._recorded[layer], self._filled
        for kept, given in zip(recorded.inputs, _flat(args, kwargs), strict=True):
            if kept is given or filled.get(id(kept)) is given is not None:
                continue
            if isinstance(kept, Tensor):
                filled[id(kept)] = given
                kept.copy_(given)
            elif kept != given:
                return self._run_compiled(layer, *args, **kwargs)
        recorded.tape.play()
        return recorded.output


def _flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [part for value in (*args, *kwargs.values()) for part in (value if type(value) is tuple else (value,))]
