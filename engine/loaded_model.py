"""A model as one rank holds it: downloaded, loaded onto its device, warmed up, and described for clients."""

import importlib.metadata
import os
from contextlib import suppress

import torch

import tpuchat
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.loading import generation_defaults, weights
from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.warmup import Warmup
from tpuchat.engine.sharding.planner import styles_of
from tpuchat.engine.sharding.readback import read_back
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Emit, Notice, Progress
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Loaded, Problem, Setup
from tpuchat.text import tally


class LoadedModel:
    """The model and all that goes with it on this rank."""

    description: Loaded  # What clients are told. `warm_up` sets this and `pids`.
    pids: list[int]  # Of every rank, in order.

    def __init__(self, load_plan: LoadPlan, backend: Backend, group: ControlGroup, emit: Emit) -> None:
        """Download the model, claim the device and load the weights."""
        self.load_plan, self.backend, self.group = load_plan, backend, group
        self.compiles = CompileLog(emit, backend, group.rank)
        self._emit = emit
        torch.set_grad_enabled(False)  # For the life of the process, since a change of grad mode would recompile.
        weights.download(load_plan, emit)
        tokenizer = weights.load_tokenizer(load_plan)
        emit(Progress(f"Starting the {load_plan.hardware.name}"))
        backend.claim()
        self.module = weights.load_model(load_plan, backend, emit)
        self.vocabulary = Vocabulary(tokenizer, frozenset(generation_defaults.eos_ids(self.module, tokenizer)))
        self.warmup = Warmup(self.module, backend, load_plan.plan.context, group, self.compiles, emit)
        self._swapped_layers = weights.swap_in_kernels(self.module) if load_plan.options.kernels else None
        if self._swapped_layers is not None:
            emit(Notice(f"Layers swapped for Hub kernels: {tally(self._swapped_layers)}."))

    def warm_up(self, client_options: EngineOptions) -> None:
        """Get ready for the first reply.

        `client_options` are the options as they were asked for, by which a client recognizes this engine.
        """
        options, quantization = self.load_plan.options, self.load_plan.quantization
        self._emit(Progress("Checking the decode loop"))
        mode = "never" if quantization and not quantization.compiles else options.compile
        self.warmup.start(mode, fast_path=options.fast_path == "on", plain_obstacle=self._plain_obstacle())
        self.description = self._describe(client_options)
        self.pids = [int(pid) for (pid,) in self.group.gather([os.getpid()])]

    def _plain_obstacle(self) -> Problem | None:
        """Why the plain path could not stand in for the fast one, which on a TPU needs less memory."""
        plan = self.load_plan.planned(fast_path="off")
        if plan.fits:
            return None
        cause = "Plain torch.compile cannot take over, since its second copy of the cache does not fit."
        return Problem(cause, f"Start again with --fast-path off. {plan.advice}")

    def _describe(self, client_options: EngineOptions) -> Loaded:
        load_plan, runner, adapter = self.load_plan, self.warmup.runner, self.load_plan.adapter
        plan = read_back(load_plan.plan, self.module, runner.cache.bytes if runner else 0, self.group)
        packages = ["torch", "transformers", "tokenizers", *self.backend.packages, *(["peft"] if adapter else [])]
        setup = Setup(
            model=load_plan.source.name,
            revision=load_plan.source.commit,
            device=load_plan.hardware.device,
            chip=load_plan.hardware.name,
            dtype=plan.dtype,
            tp_size=plan.tp_size,
            tp_plan=styles_of(plan.rules),
            context=plan.context,
            versions=_versions(*packages),
            adapter=adapter.name if adapter else None,
            adapter_revision=adapter.commit if adapter else None,
        )
        return Loaded(
            options=client_options,
            setup=setup,
            hardware=load_plan.hardware,
            plan=plan,
            sampling=generation_defaults.sampling(self.module),
            loop="static" if runner else "generate",
            has_chat_template=bool(self.vocabulary.tokenizer.chat_template),
            vocabulary=self.module.get_input_embeddings().weight.shape[0],
            eos_ids=sorted(self.vocabulary.eos_ids),
            active_share=load_plan.spec.active_parameters / load_plan.spec.parameters,
            swapped_layers=self._swapped_layers,
        )


def _versions(*packages: str) -> dict[str, str]:
    versions = {"tpuchat": tpuchat.__version__}
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
