"""A model as one rank holds it: downloaded, loaded onto its device, warmed up, and described for clients."""

import dataclasses
import gc
import importlib.metadata
import os
from contextlib import suppress
from typing import Any

import torch

import tpuchat
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import failing_alone, fatal_on_error
from tpuchat.engine.inspect.scorer import Scorer
from tpuchat.engine.loading import generation_defaults, hot_swap, weights
from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.engine.loading.tokenizer import LoadedTokenizer, load_tokenizer
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.warmup import Warmup
from tpuchat.engine.sharding.planner import styles_of
from tpuchat.engine.sharding.readback import read_back
from tpuchat.engine.shards import local
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Emit, Notice, Phase, Progress
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Loaded, Problem, Setup
from tpuchat.text import tally


@dataclasses.dataclass
class MemoryUse:
    """The bytes that this rank holds, as soon as each figure is known."""

    weight_bytes: int | None = None
    cache_bytes: int | None = None


class LoadedModel:
    """The model and all that goes with it on this rank."""

    module: Any
    vocabulary: Vocabulary
    warmup: Warmup
    scorer: Scorer
    description: Loaded  # What clients are told. `warm_up` sets this and `pids`.
    pids: list[int]  # Of every rank, in order.

    def __init__(
        self, load_plan: LoadPlan, backend: Backend, group: ControlGroup, emit: Emit, memory: MemoryUse
    ) -> None:
        """Download the model, claim the device and load the weights."""
        self.load_plan, self.backend, self.group = load_plan, backend, group
        self.compiles = CompileLog(emit, backend, group.rank)
        self._emit, self._memory = emit, memory
        self._lora_slots: hot_swap.LoraSlots | None = None
        torch.set_grad_enabled(False)  # For the life of the process, since a change of grad mode would recompile.
        weights.download(load_plan, emit)
        self._tokenizer = load_tokenizer(load_plan)
        self.announce_tokenizer()
        emit(Progress(Phase.STARTING, f"Starting the {load_plan.hardware.name}"))
        backend.claim()
        weights.check_sharding(load_plan, group, emit)
        self._load()

    def announce_tokenizer(self) -> None:
        """Send the tokenizer's notices. They hold only until the adapter changes, since that may bring another."""
        for notice in self._tokenizer.notices:
            self._emit(Notice(notice, about_adapter=True))

    def warm_up(self, client_options: EngineOptions) -> None:
        """Get ready for the first reply.

        `client_options` are the options as they were asked for, by which a client recognizes this engine.
        """
        options, quantization = self.load_plan.options, self.load_plan.quantization
        self._emit(Progress(Phase.WARMING_UP, "Checking the decode loop"))
        mode = "never" if quantization and not quantization.compiles else options.compile
        self.warmup.start(mode, fast_path=options.fast_path == "on", plain_obstacle=self._plain_obstacle())
        self._memory.cache_bytes = self.warmup.runner.cache.bytes if self.warmup.runner else None
        self.description = self._describe(client_options)
        self.pids = [int(pid) for (pid,) in self.group.gather([os.getpid()])]

    def change_adapter(self, wanted: LoadPlan) -> None:
        """Take on a plan that differs from the loaded one only in its adapter. The KV cache is emptied.

        A Failure leaves the model as it was.
        """
        with failing_alone("Loading the adapter"):
            weights.download(wanted, self._emit)
            tokenizer = load_tokenizer(wanted)
            vocabulary = self._vocabulary_of(tokenizer)
        self._emit(Progress(Phase.LOADING, "Changing the adapter"))
        loaded, slots, scales = self.load_plan, self._lora_slots, wanted.lora_scales
        factors = hot_swap.read(wanted.adapter, scales) if slots and wanted.adapter and scales else {}
        is_plain_or_off = bool(factors) or not wanted.adapter
        with fatal_on_error():
            self._tokenizer = tokenizer
            if slots and is_plain_or_off and slots.can_hold(factors):
                slots.copy_in(factors)
                if self.warmup.accept_new_weights():
                    # With no adapter the plan may choose bfloat16, but the weights have not changed, so keep the specs.
                    self.load_plan = dataclasses.replace(wanted, alone=loaded.alone, sharded=loaded.sharded)
                    self.vocabulary = vocabulary
                    self.description = self._describe(wanted.options)
                    return
            same_dtype = loaded.plan.dtype == wanted.plan.dtype
            can_reuse_base = same_dtype and not (loaded.spec.widened or wanted.spec.widened)
            base = self._release(keep_base=can_reuse_base)
            self.load_plan = wanted
            self._load(base)
            self.warm_up(wanted.options)

    def _load(self, base: Any = None) -> None:
        plan, emit = self.load_plan, self._emit
        self.backend.set_matmul_precision(plan.plan.dtype)
        self.module = weights.load_model(plan, self.backend, emit, base)
        # A quantized checkpoint has other kinds of layer.
        if plan.adapter and plan.lora_scales and not plan.merges_adapter and not plan.quantization:
            self._lora_slots = hot_swap.LoraSlots(self.module, plan.adapter, plan.lora_scales)
        self._memory.weight_bytes = sum(local(weight).nbytes for weight in self.module.parameters())
        self.vocabulary = self._vocabulary_of(self._tokenizer)
        self._sampling, self._sampling_from_model, notices = generation_defaults.sampling(self.module)
        self.warmup = Warmup(self.module, self.backend, plan.plan.context, self.group, self.compiles, emit)
        self.scorer = Scorer(self.module, self.backend, self.group, self.warmup, self.compiles, emit)
        self._swapped_layers = weights.swap_in_kernels(self.module) if plan.options.kernels else None
        if self._swapped_layers is not None:
            notices.append(f"Layers swapped for Hub kernels: {tally(self._swapped_layers)}.")
        for notice in notices:
            emit(Notice(notice))

    def _release(self, keep_base: bool) -> Any:
        """Free the programs, the cache and the adapter. Return the base model if it is wanted and still as loaded."""
        base_is_untouched = self._lora_slots or not self.load_plan.adapter
        base = self.module if keep_base and base_is_untouched and not self.load_plan.options.kernels else None
        self.warmup.abandon_compile()
        self.backend.restore_model(self.module)
        if self._lora_slots:
            self._lora_slots.remove_from(self.module)
        self._lora_slots = None
        del self.module, self.warmup, self.scorer
        torch.compiler.reset()  # Dynamo's graphs would keep the old tensors alive.
        self.compiles.expect_again()
        gc.collect()
        return base

    def _vocabulary_of(self, loaded: LoadedTokenizer) -> Vocabulary:
        return Vocabulary(loaded.tokenizer, frozenset(generation_defaults.eos_ids(self.module, loaded.tokenizer)))

    def _plain_obstacle(self) -> Problem | None:
        """Why the plain path could not stand in for the fast one, which on a TPU needs less memory."""
        plan = self.load_plan.on_the_plain_path()
        if plan.fits:
            return None
        cause = "Plain torch.compile cannot take over, since its second copy of the cache does not fit."
        return Problem(cause, f"Start again with --fast-path off. {plan.advice}")

    def _describe(self, client_options: EngineOptions) -> Loaded:
        load_plan, runner, adapter = self.load_plan, self.warmup.runner, self.load_plan.adapter
        plan = read_back(load_plan.plan, self.module, runner.cache.bytes if runner else 0, self.group)
        packages = ["torch", "transformers", "tokenizers", *self.backend.packages, *(["peft"] if adapter else [])]
        ring_length, ring_bytes = runner.cache.ring_size if runner else (0, 0)
        setup = Setup(
            model=load_plan.source.name,
            revision=load_plan.source.commit,
            device=load_plan.hardware.device,
            chip=load_plan.hardware.name,
            dtype=plan.dtype,
            quantize=plan.quantize,
            tp_size=plan.tp_size,
            tp_plan=styles_of(plan.rules),
            context=plan.context,
            versions=_versions(*packages),
            adapter=adapter.name if adapter else None,
            adapter_revision=adapter.commit if adapter else None,
            tokenizer=self._tokenizer.origin,
        )
        return Loaded(
            options=client_options,
            setup=setup,
            hardware=load_plan.hardware,
            plan=plan,
            sampling=self._sampling,
            sampling_from_model=self._sampling_from_model,
            loop="static" if runner else "generate",
            has_chat_template=bool(self.vocabulary.tokenizer.chat_template),
            vocabulary=self.module.get_input_embeddings().weight.shape[0],
            eos_ids=sorted(self.vocabulary.eos_ids),
            active_share=load_plan.spec.share_read_by_a_token,
            swapped_layers=self._swapped_layers,
            ring_length=ring_length,
            ring_bytes=ring_bytes,
            tokenizer_files=self._tokenizer.files,
        )


def _versions(*packages: str) -> dict[str, str]:
    versions = {"tpuchat": tpuchat.__version__}
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
