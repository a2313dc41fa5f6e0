"""Making a loaded model ready to reply: choosing how it will run, then compiling and checking each program.

A model runs in one of four ways. Three use the static loop: the fast path, plain torch.compile, and eager, which is for
when nothing may be compiled. The fourth is generate(). If the fast path fails, plain takes over, and if the static loop
cannot give the model's tokens at all, generate() does. Each such change comes with a notice.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import Compilation, Program, ProgramRejected, Shape
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import is_out_of_memory
from tpuchat.engine.non_finite import NonFiniteOutput, first_non_finite_weight
from tpuchat.engine.runtime.cache_layout import fill_example_cache
from tpuchat.engine.runtime.compile_job import CompileJob
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.kv_cache import KVCache
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.rehearsal import Verdict, rehearse
from tpuchat.engine.runtime.self_check import SelfCheck
from tpuchat.engine.runtime.shapes import declare_shapes
from tpuchat.engine.runtime.span_cache import empty_layers
from tpuchat.engine.runtime.support import UnsupportedModel, freeze_rope, require_supported
from tpuchat.errors import Failure, summarize
from tpuchat.protocol.messages import Emit, Notice, WarmUp
from tpuchat.protocol.records import Problem

log = logging.getLogger(__name__)
_Path = Literal["fast", "plain", "eager"]


class Warmup:
    """Owns the model's runner, and the list of shapes that are still to be compiled. Every rank does the same."""

    def __init__(
        self, model: Any, backend: Backend, context: int, group: ControlGroup, compiles: CompileLog, emit: Emit
    ) -> None:
        self.runner: ModelRunner | None = None  # None if the model has to go through generate().
        self.pending: list[Shape] = []
        self._model, self._backend, self._context = model, backend, context
        self._group, self._compiles, self._emit = group, compiles, emit
        self.check = SelfCheck(model, backend, context)
        self._path: _Path = "eager"
        self._gave_nan = False
        self._job: CompileJob | None = None  # The compile of the first pending shape, once it has begun.

    @property
    def is_on_fast_path(self) -> bool:
        return self.runner is not None and self._path == "fast"

    def start(self, mode: str, fast_path: bool, plain_obstacle: Problem | None = None) -> None:
        """Do what must come before the first reply.

        `mode` is the `compile` setting: auto, always or never. A `plain_obstacle` says why the plain path cannot take
        over if the fast path fails.
        """
        try:
            require_supported(self._model, self._context)
            verdict = self._rehearse()
            self.runner = runner = self._build_runner(reads_chunks=verdict.chunk_fault is None)
            try:
                self._path = self._first_path(mode, fast_path)
                if self._path == "fast" and verdict.fast_path_fault:
                    raise ProgramRejected(verdict.fast_path_fault)
                self._take_path(runner, self._path)
            except Exception as error:
                if self._path != "fast":
                    raise
                self._leave_fast_path(runner, error, plain_obstacle)
        except Exception as error:  # Any model's code runs here, and generate() may well cope where we did not.
            self._fall_back_to_generate(error)
        while mode == "always" and self.pending:
            self.compile_next()
        self._backend.wait_for_cache_writes()  # A script may end the engine after one short reply.

    def advance(self) -> None:
        """Do one short piece of the warm-up: trace the next shape, or check it if the compiler is done with it."""
        assert self.runner
        if self._job:
            if self._group.all_true(self._job.is_compiled):
                self.compile_next()
            return
        with self._surviving_failure_of(shape := self.pending[0]):
            with self.runner.scratch_cache(self.check.positions_written([shape])):
                self._job = self._start_job(self.runner, shape)
                self.check.expected_logits(self.runner, [shape])  # A part of the check, to keep the last piece short.
            if self._job.runs_in_background:
                self._job.announce_background()
            else:
                self._add_programs(self.runner, [shape])

    def compile_next(self) -> None:
        """Compile and check the next pending shape now. The chat's cache is kept, unless the program fails."""
        assert self.runner
        with self._surviving_failure_of(self.pending[0]):
            self._add_programs(self.runner, self.pending[:1])

    def compile_up_to(self, tokens: int) -> None:
        """Compile pending shapes until a chat of this many tokens can be served. Raise Failure if it cannot."""
        assert self.runner
        while self.runner.longest_chat < tokens and self.pending and self.pending[0].span >= tokens:
            self.compile_next()
        if (longest := self.runner.longest_chat) < tokens:
            cause = f"The programs for more than {longest:,} tokens could not be compiled."
            raise Failure(cause, f"Start again with --context {longest}, or with --fast-path off.")

    def spare_cache(self, length: int) -> KVCache:
        """Return an empty cache like the chat's, but of this length, and with each position in its own slot."""
        example, _ = fill_example_cache(self._model, self.check.reference_ids)
        layers = empty_layers(self._model.config, length, slack=length)  # That much slack leaves no rings.
        cache = KVCache(layers, example, self._backend, length)
        cache.for_model.set_span(length)
        return cache

    def wait_for_compiler(self) -> None:
        if self._job:
            self._job.wait()

    def abandon_compile(self) -> None:
        """Drop the compile that is under way, once its thread has finished. Its shape stays pending."""
        if self._job:
            self._job.abandon()
        self._job = None

    def accept_new_weights(self) -> bool:
        """Empty the cache after weights were changed in place, and check that the programs have seen the change.

        Return False if the model needs a new warm-up instead, because it gives NaN now or did so at its start.
        """
        if not (runner := self.runner):
            return not self._gave_nan
        runner.cache.reset()
        with self._compiles.none_expected("self-check"):
            self.check.run_reference()
            if not self.check.reference_logits.isfinite().all():
                return False
            with runner.scratch_cache(self.check.positions_written([])):
                self._require_no_fault(runner, {})
        return True

    def _rehearse(self) -> Verdict:
        """Try the loop on the model's twin. Only rank 0 does, so that all ranks go on in the same way."""
        found = rehearse(self._model, self._backend) if self._group.is_rank_zero else None
        verdict: Verdict = self._group.broadcast(found, Verdict)
        if verdict.loop_fault:
            raise UnsupportedModel(verdict.loop_fault)
        if not verdict.has_twin:
            self._emit(Notice("No tiny copy of this model could be built, so the loop gets only a short check."))
        if verdict.chunk_fault:
            self._emit(Notice(f"Prompts are read one token at a time, because in chunks, {verdict.chunk_fault}."))
        return verdict

    def _build_runner(self, reads_chunks: bool) -> ModelRunner:
        layers = empty_layers(self._model.config, self._context)
        reason = "One plain forward pass, to size the cache and to check the programs against"
        with self._compiles.expected("eager", f"{self.check.reference_tokens} tokens", reason):
            example = self.check.run_reference()
            self._require_finite_reference()
            cache = KVCache(layers, example, self._backend, self._context)
            cache.warm_up_copies()
        freeze_rope(self._model)
        self._backend.prepare_model(self._model, cache.for_model)
        vocabulary = self.check.reference_logits.shape[-1]
        runner = ModelRunner(self._model, cache, self._backend, self._context, vocabulary, reads_chunks)
        if not self._backend.compiles_eager_ops:  # Replies run eagerly until their shapes are compiled.
            with runner.scratch_cache(self.check.positions_written([])):
                self._require_no_fault(runner, {})
        return runner

    def _require_finite_reference(self) -> None:
        """A model that gives NaN stays loaded, so that its weights can be inspected."""
        if not self._group.all_true(bool(self.check.reference_logits.isfinite().all())):
            raise NonFiniteOutput(first_non_finite_weight(self._model, self._group))

    def _first_path(self, mode: str, fast_path: bool) -> _Path:
        if mode == "never":
            return "eager"
        obstacle = self._backend.why_no_compiler()
        if not self._group.all_true(obstacle is None):
            self._emit(Notice(obstacle or "Another rank has no compiler, so the model runs eagerly."))
            return "eager"
        return "fast" if fast_path else "plain"

    def _take_path(self, runner: ModelRunner, path: _Path) -> None:
        """Start on `path`, and compile the shapes that no reply can do without."""
        essential, optional = declare_shapes(self._backend, self._context, runner.draft_tokens, runner.reads_chunks)
        if path == "eager":  # Nothing is added later, so these have to serve a chat of any length.
            essential, optional = [shape._replace(span=self._context) for shape in essential], []
        self._path, self.pending = path, essential + optional
        self._report_progress(runner)
        if essential:
            self._add_programs(runner, essential)

    def _leave_fast_path(self, runner: ModelRunner, error: Exception, plain_obstacle: Problem | None = None) -> None:
        self._raise_if_fatal(error)
        if plain_obstacle:
            raise Failure(f"The fast path failed, because {_reason(error)}. {plain_obstacle.cause}", plain_obstacle.fix)
        self._emit(Notice(f"The fast path is off, because {_reason(error)}. Plain torch.compile takes over."))
        self._take_path(runner, "plain")

    def _fall_back_to_generate(self, error: Exception) -> None:
        self._gave_nan = isinstance(error, NonFiniteOutput)
        if not self._gave_nan:  # All ranks raise that one together.
            self._raise_if_fatal(error)
        why = _reason(error)
        cost = "It will compile as it goes" if self._backend.compiles_eager_ops else "It is slower"
        self._backend.restore_model(self._model)
        self.runner, self.pending = None, []
        notice = f"Using plain generate(), because {why}. {cost}, and reads the whole chat each turn."
        self._emit(Notice(error.problem.cause if isinstance(error, NonFiniteOutput) else notice))
        self._emit(WarmUp(0, 0))

    @contextmanager
    def _surviving_failure_of(self, shape: Shape) -> Iterator[None]:
        """If work on an optional shape fails, go on without that shape."""
        assert self.runner
        try:
            yield
        except Exception as error:
            self.abandon_compile()
            if self._path == "fast" and not self.runner.programs:
                self._leave_fast_path(self.runner, error)
                return
            # The programs that have passed their check can serve replies without this one.
            self._raise_if_fatal(error)
            self._emit(Notice(f"Going on without the compiled {shape.kind} step {shape}, because {_reason(error)}."))
            self.pending.remove(shape)
            self._report_progress(self.runner)

    def _add_programs(self, runner: ModelRunner, shapes: list[Shape]) -> None:
        """Compile `shapes`, which head the pending list, and give them to the runner if they pass the check."""
        new = {}
        with runner.scratch_cache(self.check.positions_written(shapes)):
            for shape in shapes:
                job, self._job = self._job or self._start_job(runner, shape), None
                new[shape] = job.finish()
            with self._watching_the_check():
                self._require_no_fault(runner, new)
        runner.programs |= new
        self.pending = [shape for shape in self.pending if shape not in new]
        self._report_progress(runner)

    def _watching_the_check(self) -> AbstractContextManager[None]:
        """A compiled program must not compile again in the check, but eager work meets new operations there."""
        if self._path == "eager":
            return self._compiles.expected("eager", "self-check", "Checks the steps against the model")
        return self._compiles.none_expected("self-check")

    def _start_job(self, runner: ModelRunner, shape: Shape) -> CompileJob:
        def begin() -> Compilation:
            if self._path == "fast":
                return runner.builder.compile_fast(shape, self._group)
            if self._path == "plain":
                return runner.builder.compile_plain(shape)
            return Compilation(lambda: runner.builder.eager_program(shape))

        return CompileJob(runner, self._compiles, self._reported_kind(shape), shape, begin)

    def _reported_kind(self, shape: Shape) -> str:
        return "eager" if self._path == "eager" else shape.kind

    def _require_no_fault(self, runner: ModelRunner, new: dict[Shape, Program]) -> None:
        fault = self.check.find_fault(runner, new)
        if not self._group.all_true(fault is None):
            raise ProgramRejected(fault or "a step failed its check on another rank")

    def _report_progress(self, runner: ModelRunner) -> None:
        pending = [(self._reported_kind(shape), str(shape)) for shape in self.pending]
        self._emit(WarmUp(len(runner.programs), len(runner.programs) + len(pending), pending))

    def _raise_if_fatal(self, error: Exception) -> None:
        """Log an error, and raise it again if the engine cannot go on another way."""
        log.warning("The %s path failed", self._path, exc_info=error)
        # Every rank raises these two at the same point. After any other error, the rest may be in a collective.
        ranks_agree = self._group.size == 1 or isinstance(error, UnsupportedModel | ProgramRejected)
        if isinstance(error, Failure) or is_out_of_memory(error) or not ranks_agree:
            raise error


def _reason(error: Exception) -> str:
    """An error, worded to follow "because" in a notice."""
    if isinstance(error, UnsupportedModel | ProgramRejected):
        return str(error)
    return f"a step failed ({summarize(error, 200)})"
