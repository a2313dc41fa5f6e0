"""Loading the weights that a load plan names."""

import gc
import importlib.util
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import DistributedConfig
from transformers.utils import logging as transformers_logging

from tpuchat import paths
from tpuchat.catalog.download import OnProgress, fetch_weights
from tpuchat.catalog.source import Source
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.failures import is_out_of_memory
from tpuchat.engine.generation import custom_generate
from tpuchat.engine.loading import adapters, embeddings, hf_config, int8, preflight
from tpuchat.engine.loading.checkpoint import Checkpoint
from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.engine.loading.tokenizer import require_tokenizer
from tpuchat.engine.sharding.conversions import converting_before_sharding
from tpuchat.engine.sharding.planner import overrides_of, require_fit
from tpuchat.engine.sharding.rehearsal import require_correct_sharding
from tpuchat.errors import BadInput, Failure, install_hint, summarize
from tpuchat.protocol.messages import Emit, Notice, Phase, Progress
from tpuchat.text import size

_PROGRESS_SECONDS = 0.1


class _Throttle:
    """Reports progress, but no more than ten times a second."""

    def __init__(self, emit: Emit, progress: Progress) -> None:
        self._emit, self._progress, self._last = emit, progress, 0.0

    def __call__(self, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._last > _PROGRESS_SECONDS:
            self._last = time.monotonic()
            self._emit(replace(self._progress, done=done, total=total))


def download_progress(emit: Emit) -> OnProgress:
    return _Throttle(emit, Progress(Phase.DOWNLOADING, "Downloading", in_bytes=True))


def download(load_plan: LoadPlan, emit: Emit) -> None:
    for source in filter(None, (load_plan.source, load_plan.adapter)):
        fetch_weights(source, download_progress(emit))


def require_loadable(load_plan: LoadPlan) -> None:
    """Refuse now whatever would fail after the download."""
    if load_plan.plan.obstacle:
        raise Failure.of(load_plan.plan.obstacle)
    require_fit(load_plan.plan)
    backend = backend_for(load_plan.hardware)
    needed = backend.hub_kernel_packages if load_plan.options.kernels else ()
    if missing := [package for package in needed if importlib.util.find_spec(package) is None]:
        raise BadInput(f"--kernels needs {' and '.join(missing)}.", install_hint(backend.hub_kernel_extra))
    preflight.check_weights(load_plan.source, load_plan.config, load_plan.options.trust_remote_code, load_plan.expands)
    require_tokenizer(load_plan)


def check_sharding(load_plan: LoadPlan, group: ControlGroup, emit: Emit) -> None:
    """Refuse a plan that would give other output than one chip. Every rank must call this."""
    if group.size > 1:
        auto_class = hf_config.auto_class(load_plan.config, load_plan.source.name, load_plan.with_vision_tower)
        make = partial(auto_class.from_config, trust_remote_code=load_plan.options.trust_remote_code)
        emit(Progress(Phase.STARTING, "Checking the sharding"))
        require_correct_sharding(load_plan.config, make, load_plan.plan, group, emit)


def load_model(load_plan: LoadPlan, backend: Backend, emit: Emit, base: Any = None) -> Any:
    """Load the model with its adapter. `base` is the same model without one, if that is on the device already."""
    plan, source = load_plan.plan, load_plan.source
    load = _load_copy if load_plan.loads_from_copy else _load_original
    finishes_on_host = plan.tp_size == 1 and bool(plan.quantize or load_plan.adapter_fit.vocabulary)
    placement: dict[str, Any] = {"device_map": "cpu" if finishes_on_host else backend.device}
    if plan.tp_size > 1:
        placement = {"distributed_config": DistributedConfig(tp_size=plan.tp_size, tp_plan=overrides_of(plan))}
    if base is not None:
        model = base
    elif plan.quantize:
        quantizer = int8.Quantizer(load_plan.spec.vocabulary, backend)
        with quantizer.watching():
            model = load(load_plan, emit, **placement)
        quantizer.finish(model)
    else:
        model = load(load_plan, emit, **placement)
    if finishes_on_host:
        model.to(backend.device)
    if load_plan.adapter and not load_plan.merges_adapter:
        adapters.attach(model, load_plan.adapter)
    if load_plan.spec.widened:
        backend.widen_bfloat16(model, load_plan.spec.layers_read_directly(model))
    if load_plan.options.trust_remote_code and source.has(custom_generate.FILE):
        custom_generate.install(model, source)
    return model.eval().requires_grad_(False)


def prepare_host(load_plan: LoadPlan, emit: Emit) -> None:
    """Do once for this host what its ranks would otherwise each do: download the model, and write any plain copy."""
    download(load_plan, emit)
    if not load_plan.loads_from_copy:
        return
    folder = folder_of_copy()
    shutil.rmtree(folder, ignore_errors=True)
    needed, free = sum(weight.bytes for weight in load_plan.sharded.weights), shutil.disk_usage(folder.parent).free
    if needed > free:
        cause = f"A plain copy of the model needs {size(needed)} in {folder.parent}, and {size(free)} is free."
        raise Failure(cause, "Free some space, or set TPUCHAT_HOME to a larger disk.")
    model = _load_original(load_plan, emit, device_map="cpu")
    if load_plan.adapter:
        emit(Progress(Phase.LOADING, "Merging the adapter"))
        model = adapters.merge(model, load_plan.adapter, load_plan.adapter_fit)
    emit(Progress(Phase.LOADING, "Writing a plain copy of the model"))
    model.save_pretrained(folder)
    del model
    gc.collect()  # This process lives on, as torchrun or as the one rank.


def folder_of_copy() -> Path:
    """Return the folder for the copy of the model that is expanded, or has the adapter merged in."""
    return paths.scratch_folder() / "plain-copy"


def _load_original(load_plan: LoadPlan, emit: Emit, **placement: Any) -> Any:
    trusted = load_plan.options.trust_remote_code
    checkpoint = Checkpoint(load_plan.source, load_plan.config, trusted, load_plan.expands, load_plan.with_vision_tower)
    model = _load(checkpoint, load_plan, emit, **placement)
    if vocabulary := load_plan.adapter_fit.vocabulary:
        embeddings.resize(model, vocabulary)
    return model


def _load_copy(load_plan: LoadPlan, emit: Emit, **placement: Any) -> Any:
    source, trusted = Source(load_plan.source.name, folder_of_copy()), load_plan.options.trust_remote_code
    checkpoint = Checkpoint(
        source,
        hf_config.read_config(source, trusted),
        trusted,
        expands=False,
        with_vision_tower=load_plan.with_vision_tower,
    )
    return _load(checkpoint, load_plan, emit, **placement)


def _load(checkpoint: Checkpoint, load_plan: LoadPlan, emit: Emit, **placement: Any) -> Any:
    plan, source = load_plan.plan, load_plan.source
    try:
        with (
            _reporting_progress(_Throttle(emit, Progress(Phase.LOADING, "Loading weights"))),
            converting_before_sharding() if "distributed_config" in placement else nullcontext(),
        ):
            model, notices = checkpoint.load(dtype=getattr(torch, plan.dtype), **placement)
    except ImportError as error:
        raise hf_config.missing_package(source.name, error) from error
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        if is_out_of_memory(error) or plan.tp_size > 1:
            raise
        fix = source.repair_hint(source.weight_files()[0])
        raise BadInput(f"The weights of {source.name} cannot be loaded: {summarize(error)}", fix) from error
    for notice in notices:
        emit(Notice(notice))
    return model


def swap_in_kernels(model: Any) -> dict[str, int]:
    """Turn on Hub kernels, and count by class the layers whose forward really changed."""

    def forwards() -> dict[Any, Any]:
        return {module: getattr(module.forward, "__func__", module.forward) for module in model.modules()}

    before = forwards()
    model.use_kernels = True
    changed = (module for module, forward in forwards().items() if forward is not before.get(module, forward))
    return dict(Counter(type(module).__name__ for module in changed))


@contextmanager
def _reporting_progress(report: _Throttle) -> Iterator[None]:
    """Send the progress of loading to `report`, in place of transformers' progress bar."""

    def counted(weights: Any) -> Iterator[Any]:
        for done, weight in enumerate(weights):
            report(done, len(weights))
            yield weight

    def hook(make_bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return counted(args[0]) if kwargs.get("desc") == "Loading weights" else make_bar(*args, **kwargs)

    previous = transformers_logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
