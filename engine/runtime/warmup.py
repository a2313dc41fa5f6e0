"""A loaded model made ready to reply: which loop serves it, proof that the loop is right, and its warm-up."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tpuchat.engine.backends.base import Policy
from tpuchat.engine.backends.cpu import kernels, layerwise
from tpuchat.engine.backends.tpu import program
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import is_out_of_memory
from tpuchat.engine.generation import hf_generate
from tpuchat.engine.generation.sampling import ChipProgram, ChipSampler, Sampler, choose_on_chip
from tpuchat.engine.runtime import self_check
from tpuchat.engine.runtime.compile_log import CompileLog, Emit
from tpuchat.engine.runtime.kv_cache import ChatCache, UnsupportedModel, copy_states, empty_layers
from tpuchat.engine.runtime.model_runner import Drafts, Driver, Shape, StaticDecoder
from tpuchat.errors import summarize
from tpuchat.protocol.messages import Notice, WarmUp
from tpuchat.protocol.options import Sampling

log = logging.getLogger(__name__)
_PURPOSES = {
    "prefill": "Reads the prompt, {tokens} tokens at a time",
    "decode": "Writes a token, with up to {span} in the cache",
    "verify": "Checks tokens drafted from the prompt",
}


@dataclass
class Program:
    kind: str
    shape: str
    reason: str
    rehearse: Callable[[], None]
    essential: bool  # Where eager work compiles too, no reply can do without it.


class Runner:
    def __init__(
        self, model: Any, policy: Policy, context: int, group: ControlGroup, compiles: CompileLog, emit: Emit
    ) -> None:
        self.model = model
        self.decoder: StaticDecoder | None = None
        self.pending: list[Program] = []
        self._policy = policy
        self._context = context
        self._group = group
        self._compiles = compiles
        self._emit = emit
        self._declared = 0
        self._may_fuse = policy.splits_at_collectives and group.size > 1
        self._choose_on_chip: ChipProgram = choose_on_chip
        self._example_logits = torch.empty(0)

    def prepare(self, mode: str) -> None:
        """Build the static loop, compile what `mode` asks for, and check the loop against a plain forward pass."""
        try:
            self_check.check_config(self.model, self._context)
            self._build(mode)
        except Exception as error:  # Any model's code runs here, and generate() may well cope where we did not.
            self._raise_if_fatal(error)
            why = (
                str(error)
                if isinstance(error, UnsupportedModel)
                else f"the loop failed on it ({summarize(error, 200)})"
            )
            layerwise.uninstall(self.model)
            self.decoder, self.pending = None, []
            cost = "It is slower" if self._policy.eager_is_free else "It will compile as it goes"
            self._emit(Notice(f"Using plain generate(), because {why}. {cost}, and reads the whole chat each turn."))
            self._emit(WarmUp(0, 0))
        while mode == "always" and self.pending:
            self.compile_next()

    def run(self, prompt: list[int], settled: int, driver: Driver, drafting: bool = True) -> Drafts:
        if self.decoder is None:
            with self._compiles.expected("eager", "generate()", "generate() meets new shapes", only_if_any=True):
                return hf_generate.generate(self.model, prompt, self._context, driver)
        with self._compiles.none_expected("reply"):
            return self.decoder.run(prompt, settled, driver, drafting)

    def sampler(self, sampling: Sampling, prompt: list[int], alternatives: int | None) -> Sampler:
        if self._policy.samples_on_chip:
            return ChipSampler(self._choose_on_chip, sampling, prompt, alternatives)
        return Sampler(sampling, prompt, alternatives)

    def compile_next(self) -> None:
        """A shape that will not compile costs speed, not the engine."""
        kind = self.pending[0].kind
        try:
            self._compile_next()
        except Exception as error:
            self._raise_if_fatal(error)
            self._declared -= 1 + len(self.pending)
            self.pending = []
            self._emit(WarmUp(self._declared, self._declared))
            self._emit(Notice(f"Going on without the compiled {kind} step, which failed: {summarize(error, 200)}"))

    def _compile_next(self) -> None:
        program = self.pending.pop(0)
        # Each shape, and each kind of layer, is a variant of one function, and Dynamo allows only 8 by default.
        with (
            self._compiles.expected(program.kind, program.shape, program.reason),
            torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024),
        ):
            program.rehearse()
        self._emit(WarmUp(self._declared - len(self.pending), self._declared))

    def _build(self, mode: str) -> None:
        layers = empty_layers(self.model.config, self._context)
        probe = self_check.Probe(self.model)
        example = DynamicCache(config=self.model.config)
        reason = "One plain forward pass, to size the cache and to check the loop against"
        with self._compiles.expected("eager", f"{len(probe.ids)} tokens", reason, only_if_any=True):
            probe.run_plainly(example)
        cache = ChatCache(layers, example, self.model.device)
        self.decoder = StaticDecoder(self.model, cache, self._policy, self._context)
        if self._policy.layer_by_layer:
            layerwise.install(self.model, cache)
        self._declare(self.decoder, mode)
        while self.pending and self.pending[0].essential:
            self._compile_next()
        with self._compiles.none_expected("self-check"):
            error = probe.error_of(self.decoder)
        if not self._group.agree(error <= probe.tolerance):
            raise UnsupportedModel(f"the loop's logits were {error:.1%} away from a plain forward pass")

    def _declare(self, decoder: StaticDecoder, mode: str) -> None:
        must_pad = not self._policy.eager_is_free
        if self._policy.layer_by_layer and mode != "never" and not self._group.agree(kernels.compiler() is not None):
            self._emit(Notice("There is no C++ compiler, so the model runs eagerly. Install g++ to make it faster."))
            mode = "never"
        shapes = decoder.shapes()
        if mode == "never":
            for shape in shapes[:2] if must_pad else ():
                with self._compiles.expected(
                    "eager", str(shape), "With --compile never, each operation compiles alone"
                ):
                    decoder.rehearse(shape, decoder.step)
            return
        programs = [
            Program(
                shape.kind,
                str(shape),
                _PURPOSES[shape.kind].format(**shape._asdict()),
                partial(self._rehearse_step, decoder, shape),
                essential=must_pad and place < 2,
            )
            for place, shape in enumerate(shapes)
        ]
        if decoder.cache.is_recurrent and must_pad:
            decoder.cache.copy = self._policy.compile(copy_states)
            reason = "Saves and restores the recurrent state"
            shape_name = f"{len(decoder.cache.states)} tensors"
            programs.insert(0, Program("state", shape_name, reason, decoder.cache.rehearse_copy, essential=True))
        if self._policy.samples_on_chip:
            vocabulary = self.model.config.get_text_config().vocab_size
            programs.append(Program("sample", str(vocabulary), "Chooses a token", self._rehearse_sampler, must_pad))
        self.pending = sorted(programs, key=lambda program: not program.essential)
        self._declared = len(programs)
        self._emit(WarmUp(0, self._declared))

    def _rehearse_step(self, decoder: StaticDecoder, shape: Shape) -> None:
        if self._may_fuse and shape.kind == "decode":
            if (logits := program.rehearse_fused(decoder, shape, self.model, self._policy, self._group)) is not None:
                self._example_logits = logits.cpu()
                return
            self._may_fuse = False
            self._emit(
                Notice("The ranks' programs differ, so each collective of a decode step is a launch of its own.")
            )
        if self._policy.layer_by_layer:
            may_replay = self._group.size == 1 and not decoder.cache.is_recurrent
            step = layerwise.compiled(decoder.step, self.model, self._policy, may_replay)
        else:
            step = self._policy.compile(decoder.step, **(self._policy.decode_options if shape.tokens == 1 else {}))
        # A CUDA graph is recorded on its second run.
        for _ in range(3 if self._policy.decode_options else 1):
            self._example_logits = decoder.rehearse(shape, step).cpu()

    def _rehearse_sampler(self) -> None:
        if self._group.is_leader:
            program = self._policy.compile(choose_on_chip)
            logits: Tensor = torch.zeros_like(self._example_logits).to(self.model.device)
            ChipSampler(program, Sampling(), [0], None).choose(logits)
            self._choose_on_chip = program

    def _raise_if_fatal(self, error: Exception) -> None:
        """In a group the other ranks are waiting in a collective, unless they all came to the same verdict."""
        log.warning("The static loop gave up", exc_info=error)
        if is_out_of_memory(error) or (self._group.size > 1 and not isinstance(error, UnsupportedModel)):
            raise error
