"""Making a loaded model ready to reply: choosing how it will run, then compiling and checking each program.

There are three ways, and each gives way to the next with a notice: the fast path, plain torch.compile, and generate().
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Program, ProgramRejected, Shape
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import is_out_of_memory
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.kv_cache import KVCache, empty_layers
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.self_check import SelfCheck
from tpuchat.engine.runtime.support import UnsupportedModel, require_supported
from tpuchat.errors import summarize
from tpuchat.protocol.messages import Emit, Notice, WarmUp

log = logging.getLogger(__name__)
_Path = Literal["fast", "plain", "eager"]
_PURPOSES = {
    "prefill": "Reads the prompt, {tokens} tokens at a time",
    "decode": "Writes a token, with up to {span} in the cache",
    "verify": "Checks tokens drafted from the prompt",
}


class Warmup:
    """Owns the model's runner, and the list of shapes that are still to be compiled. Every rank does the same."""

    def __init__(
        self, model: Any, backend: Backend, context: int, group: ControlGroup, compiles: CompileLog, emit: Emit
    ) -> None:
        self.runner: ModelRunner | None = None  # None if the model has to go through generate().
        self.pending: list[Shape] = []
        self._model, self._backend, self._context = model, backend, context
        self._group, self._compiles, self._emit = group, compiles, emit
        self._check = SelfCheck(model, backend, context)
        self._path: _Path = "eager"

    def start(self, mode: str, fast_path: bool) -> None:
        """Do what must come before the first reply. `mode` is the `compile` setting: auto, always or never."""
        try:
            self.runner = self._build_runner()
            self._take_path(self.runner, self._first_path(mode, fast_path))
        except Exception as error:  # Any model's code runs here, and generate() may well cope where we did not.
            self._fall_back_to_generate(error)
        while mode == "always" and self.pending:
            self.compile_next()

    def compile_next(self) -> None:
        """Compile and check the next pending shape. The chat's cache is kept, unless the program fails."""
        assert self.runner
        shape = self.pending[0]
        try:
            self._add_programs(self.runner, [shape])
        except Exception as error:
            if self._path == "fast":
                try:
                    self._leave_fast_path(self.runner, error)
                except Exception as plain_error:
                    self._fall_back_to_generate(plain_error)
                return
            self._emit(Notice(f"Going on without the compiled {shape.kind} step, because {self._explain(error)}."))
            self.pending = []
            self._report_progress(self.runner)

    def _build_runner(self) -> ModelRunner:
        require_supported(self._model, self._context)
        layers = empty_layers(self._model.config, self._context)
        reason = "One plain forward pass, to size the cache and to check the programs against"
        with self._compiles.expected("eager", f"{self._check.plain_tokens} tokens", reason, eager=True):
            example = self._check.run_plainly()
            cache = KVCache(layers, example, self._backend)
            cache.warm_up_copies()
        self._backend.prepare_model(self._model, cache.for_model)
        vocabulary = self._check.plain_logits.shape[-1]
        runner = ModelRunner(self._model, cache, self._backend, self._context, vocabulary)
        if not self._backend.compiles_eager_ops:  # Replies run eagerly until their shapes are compiled.
            with cache.set_aside():
                self._require_no_fault(runner, {})
        return runner

    def _first_path(self, mode: str, fast_path: bool) -> _Path:
        if mode == "never":
            return "eager"
        obstacle = self._backend.why_no_compiler()
        if not self._group.all_true(obstacle is None):
            self._emit(Notice(obstacle or "Another rank has no compiler, so the model runs eagerly."))
            return "eager"
        return "fast" if fast_path else "plain"

    def _take_path(self, runner: ModelRunner, path: _Path) -> None:
        """Start over on `path`, and compile the shapes that no reply can do without."""
        shapes = runner.shapes()
        # Where eager operations compile, a reply must never meet a new shape. Elsewhere it can just run eagerly.
        essential = shapes[:2] if self._backend.compiles_eager_ops else []
        self._path, self.pending = path, essential if path == "eager" else shapes
        runner.programs = {}
        self._report_progress(runner)
        try:
            if essential:
                self._add_programs(runner, essential)
        except Exception as error:
            if path != "fast":
                raise
            self._leave_fast_path(runner, error)

    def _leave_fast_path(self, runner: ModelRunner, error: Exception) -> None:
        self._emit(Notice(f"The fast path is off, because {self._explain(error)}. Plain torch.compile takes over."))
        self._take_path(runner, "plain")

    def _fall_back_to_generate(self, error: Exception) -> None:
        why = self._explain(error)
        cost = "It will compile as it goes" if self._backend.compiles_eager_ops else "It is slower"
        self._backend.restore_model(self._model)
        self.runner, self.pending = None, []
        self._emit(Notice(f"Using plain generate(), because {why}. {cost}, and reads the whole chat each turn."))
        self._emit(WarmUp(0, 0))

    def _add_programs(self, runner: ModelRunner, shapes: list[Shape]) -> None:
        """Compile `shapes`, and give them to the runner once they have passed the check."""
        with _borrowing_cache(runner, self._check.positions_written(shapes)):
            new = {shape: self._compile(runner, shape) for shape in shapes}
            with self._compiles.none_expected("self-check"):
                self._require_no_fault(runner, new)
        runner.programs |= new
        self.pending = [shape for shape in self.pending if shape not in new]
        self._report_progress(runner)

    def _compile(self, runner: ModelRunner, shape: Shape) -> Program:
        """Build a shape's program and run it once, since torch.compile compiles only then."""
        kind, reason = shape.kind, _PURPOSES[shape.kind].format(**shape._asdict())
        with (
            self._compiles.expected("eager" if self._path == "eager" else kind, str(shape), reason),
            # Each shape, and each kind of layer, is a variant of one function, and Dynamo allows only 8 by default.
            torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024),
        ):
            if self._path == "fast":
                program = runner.fast_program(shape, self._group)
            else:
                program = runner.plain_program(shape) if self._path == "plain" else runner.eager_program(shape)
            runner.launch(shape, [0] * shape.tokens, program)
            runner.cache.rewind(0)
        return program

    def _require_no_fault(self, runner: ModelRunner, new: dict[Shape, Program]) -> None:
        fault = self._check.find_fault(runner, new)
        if not self._group.all_true(fault is None):
            raise ProgramRejected(fault or "a step failed its check on another rank")

    def _report_progress(self, runner: ModelRunner) -> None:
        self._emit(WarmUp(len(runner.programs), len(runner.programs) + len(self.pending)))

    def _explain(self, error: Exception) -> str:
        """Word an error as the reason in a notice, or raise it again if the engine cannot go on.

        In a group, the other ranks would be waiting in a collective, unless they all came to the same verdict.
        """
        log.warning("The %s path failed", self._path, exc_info=error)
        if isinstance(error, UnsupportedModel | ProgramRejected):
            return str(error)
        if is_out_of_memory(error) or self._group.size > 1:
            raise error
        return f"a step failed ({summarize(error, 200)})"


@contextmanager
def _borrowing_cache(runner: ModelRunner, positions: int) -> Iterator[None]:
    """Lend the first `positions` of the cache, then fill them with the chat's tokens again."""
    cache = runner.cache
    try:
        with cache.set_aside() as chat_tokens:
            yield
            cache.rewind(0)
            for _ in runner.prefill(chat_tokens):
                if len(cache.tokens) >= positions:
                    break
    except Exception:
        cache.reset()
        raise
