"""The life of one rank. All load the model and run the same jobs; rank 0 picks them."""

import importlib.metadata
import os
from contextlib import suppress
from typing import Any

import msgspec
import torch

import tpuchat
from tpuchat.engine import environment
from tpuchat.engine.backends import detect
from tpuchat.engine.backends.base import POLICIES
from tpuchat.engine.backends.cpu import kernels
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.heartbeat import RankStatus
from tpuchat.engine.generation.sequence import FollowingDriver
from tpuchat.engine.inspect import explore
from tpuchat.engine.loading import weights
from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.engine.runtime.compile_log import CompileLog, Emit
from tpuchat.engine.runtime.warmup import Runner
from tpuchat.engine.sharding.planner import styles_of
from tpuchat.engine.sharding.readback import local, read_back
from tpuchat.protocol.messages import Notice, Progress
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import Lens, MeasureTensor
from tpuchat.protocol.records import Loaded, Setup
from tpuchat.text import tally


class Decode(msgspec.Struct, tag=True):
    ids: list[int]
    settled: int
    drafting: bool


class CompileNext(msgspec.Struct, tag=True):
    pass


Job = Decode | CompileNext | MeasureTensor | Lens


class Rank:
    def __init__(self, load_plan: LoadPlan, group: ControlGroup, status: RankStatus, emit: Emit) -> None:
        self.load_plan, self.group, self.emit = load_plan, group, emit
        hardware, plan = load_plan.hardware, load_plan.plan
        torch.set_grad_enabled(False)  # Once and for all: a change of grad mode would recompile.
        weights.download(load_plan, emit)
        self.tokenizer = weights.load_tokenizer(load_plan)
        emit(Progress(f"Starting the {hardware.name}"))
        status.device = detect.claim(hardware)
        self.compiles = CompileLog(emit, hardware.device == "tpu", group.rank)
        self.model = weights.load_model(load_plan, status.device, emit)
        status.weight_bytes = sum(local(weight).nbytes for weight in self.model.parameters())
        self._swapped = weights.swap_in_kernels(self.model) if load_plan.options.kernels else None
        if self._swapped is not None:
            emit(Notice(f"Layers swapped for Hub kernels: {tally(self._swapped)}."))
        if hardware.device == "cpu":
            kernels.load(environment.kernel_folder())

        emit(Progress("Checking the decode loop"))
        self.runner = Runner(self.model, POLICIES[hardware.device], plan.context, group, self.compiles, emit)
        eager_only = load_plan.quantization and not load_plan.quantization.compiles
        self.runner.prepare("never" if eager_only else load_plan.options.compile)
        decoder = self.runner.decoder
        self.plan = read_back(plan, self.model, decoder.cache.bytes if decoder else 0, group)
        self.pids = [int(pid) for (pid,) in group.gather([os.getpid()])]
        status.cache_bytes = self.plan.cache_bytes_per_rank[group.rank] if decoder else None

    def follow(self) -> None:
        while True:
            self.emit(Progress(""))
            job: Job = self.group.share(None, Job)
            if isinstance(job, Decode):
                self.emit(Progress("Writing"))
                self.runner.run(job.ids, job.settled, FollowingDriver(self.group), job.drafting)
            else:
                self.perform(job)

    def perform(self, job: CompileNext | MeasureTensor | Lens) -> Any:
        match job:
            case CompileNext():
                return self.runner.compile_next()
            case MeasureTensor():
                return explore.measure(self.model, job.name, self.group)
            case Lens():
                return explore.lens(self.model, job.ids, self.plan.context, self.compiles)

    def describe(self, options: EngineOptions) -> Loaded:
        load_plan, plan = self.load_plan, self.plan
        setup = Setup(
            model=load_plan.source.name,
            revision=load_plan.source.commit,
            device=load_plan.hardware.device,
            chip=load_plan.hardware.name,
            dtype=plan.dtype,
            tp_size=plan.tp_size,
            tp_plan=styles_of(plan.rules),
            context=plan.context,
            versions=_versions(load_plan),
            adapter=load_plan.adapter.name if load_plan.adapter else None,
            adapter_revision=load_plan.adapter.commit if load_plan.adapter else None,
        )
        return Loaded(
            options=options,
            setup=setup,
            hardware=load_plan.hardware,
            plan=plan,
            sampling=weights.default_sampling(self.model),
            loop="static" if self.runner.decoder else "generate",
            has_chat_template=bool(self.tokenizer.chat_template),
            vocabulary=self.model.get_input_embeddings().weight.shape[0],
            eos_ids=weights.end_tokens(self.model, self.tokenizer),
            active_share=load_plan.spec.active_parameters / load_plan.spec.parameters,
            swapped_layers=self._swapped,
        )


def _versions(load_plan: LoadPlan) -> dict[str, str]:
    versions = {"tpuchat": tpuchat.__version__}
    on_tpu = ("torch_tpu", "libtpu") if load_plan.hardware.device == "tpu" else ()
    for package in ("torch", "transformers", "tokenizers", *on_tpu, *(("peft",) if load_plan.adapter else ())):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
