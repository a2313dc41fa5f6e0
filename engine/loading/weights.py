"""Loading the weights and the tokenizer that a load plan names."""

import copy
import gc
import importlib.util
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import DistributedConfig, GgufConfig, modeling_utils
from transformers.utils import logging as transformers_logging

from tpuchat.catalog.download import fetch_weights
from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.failures import is_out_of_memory
from tpuchat.engine.loading import adapters, hf_config, int8
from tpuchat.engine.loading.load_plan import LoadPlan
from tpuchat.engine.loading.tokenizer import require_tokenizer
from tpuchat.engine.sharding.planner import overrides_of, require_fit
from tpuchat.errors import BadInput, Failure, install_hint, summarize
from tpuchat.protocol.messages import Emit, Phase, Progress
from tpuchat.text import plural

_PROGRESS_SECONDS = 0.1


class _Throttle:
    """Reports progress, but no more than ten times a second."""

    def __init__(self, emit: Emit, progress: Progress) -> None:
        self._emit, self._progress, self._last = emit, progress, 0.0

    def __call__(self, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._last > _PROGRESS_SECONDS:
            self._last = time.monotonic()
            self._emit(replace(self._progress, done=done, total=total))


def download(load_plan: LoadPlan, emit: Emit) -> None:
    for source in filter(None, (load_plan.source, load_plan.adapter)):
        fetch_weights(source, _Throttle(emit, Progress(Phase.DOWNLOADING, "Downloading", in_bytes=True)))


def require_loadable(load_plan: LoadPlan) -> None:
    """Refuse now whatever would fail after the download."""
    if load_plan.plan.obstacle:
        raise Failure.of(load_plan.plan.obstacle)
    require_fit(load_plan.plan)
    backend = backend_for(load_plan.hardware)
    needed = backend.hub_kernel_packages if load_plan.options.kernels else ()
    if missing := [package for package in needed if importlib.util.find_spec(package) is None]:
        raise BadInput(f"--kernels needs {' and '.join(missing)}.", install_hint(backend.hub_kernel_extra))
    source = load_plan.source
    source.weight_files()
    if source.commit is None:
        fetch_weights(source, lambda *_: None)  # For a local folder this only checks that the files are whole.
    require_tokenizer(load_plan)


def load_model(load_plan: LoadPlan, backend: Backend, emit: Emit, base: Any = None) -> Any:
    """Load the model with its adapter. `base` is the same model without one, if that is on the device already."""
    plan = load_plan.plan
    folder = adapters.merged_folder() if load_plan.merges_adapter else load_plan.source.folder
    placement: dict[str, Any] = {"device_map": "cpu" if plan.quantize else backend.device}
    if plan.tp_size > 1:
        placement = {"distributed_config": DistributedConfig(tp_size=plan.tp_size, tp_plan=overrides_of(plan))}
    if base is not None:
        model = base
    elif plan.quantize:
        quantizer = int8.Quantizer(load_plan.spec.vocabulary, backend)
        with quantizer.watching():
            model = _load(load_plan, folder, emit, **placement)
        quantizer.finish(model)
        if plan.tp_size == 1:
            model.to(backend.device)
    else:
        model = _load(load_plan, folder, emit, **placement)
    if load_plan.adapter and not load_plan.merges_adapter:
        adapters.attach(model, load_plan.adapter)
    if load_plan.spec.widened:
        backend.widen_bfloat16(model)
    return model.eval().requires_grad_(False)


def prepare_host(load_plan: LoadPlan, emit: Emit) -> None:
    """Do once for this host what its ranks would otherwise each do: download the model and merge its adapter."""
    download(load_plan, emit)
    if load_plan.adapter:
        model = _load(load_plan, load_plan.source.folder, emit, device_map="cpu")
        emit(Progress(Phase.LOADING, "Merging the adapter"))
        adapters.attach(model, load_plan.adapter).merge_and_unload(safe_merge=True).save_pretrained(
            adapters.merged_folder()
        )
        del model
        gc.collect()  # This process lives on, as torchrun or as the one rank.


def _load(load_plan: LoadPlan, folder: Path, emit: Emit, **placement: Any) -> Any:
    plan, source = load_plan.plan, load_plan.source
    if source.gguf:  # Always expanded: to stay packed it would fetch kernels, which are code, from the Hub.
        placement |= {"gguf_file": source.gguf, "quantization_config": GgufConfig(dequantize=True)}
        placement["config"] = copy.deepcopy(load_plan.config)  # Reading it from the file again would take seconds.
    _report_loading(_Throttle(emit, Progress(Phase.LOADING, "Loading weights")))
    try:
        with _reading_without_mmap():
            model, report = hf_config.auto_class(load_plan.config, source.name).from_pretrained(
                folder,
                dtype=getattr(torch, plan.dtype),
                trust_remote_code=load_plan.options.trust_remote_code,
                ignore_mismatched_sizes=True,  # So that they come back by name, to be refused below.
                output_loading_info=True,
                **placement,
            )
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        if is_out_of_memory(error) or plan.tp_size > 1:
            raise
        fix = source.repair_hint(source.weight_files()[0])
        raise BadInput(f"The weights of {source.name} cannot be loaded: {summarize(error)}", fix) from error
    # transformers fills such weights with random numbers and carries on.
    if unfilled := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        cause = f"{source.name} lacks {plural(len(unfilled), 'weight')} of the size its config asks for"
        raise BadInput(f"{cause}, such as {unfilled[0]}.", "Check that config.json and the weights belong together.")
    return model


@contextmanager
def _reading_without_mmap() -> Iterator[None]:
    """Make transformers read each tensor into memory of its own.

    By default a weight on the CPU stays a view of its file, so a file that is overwritten would change the running
    model. transformers' own `disable_mmap` holds each file in memory twice, and does nothing for pytorch_model.bin.
    """
    safe_open, load_state_dict = modeling_utils.safe_open, modeling_utils.load_state_dict

    def open_for_pread(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    def load_copies(*args: Any, **options: Any) -> Any:
        return {name: tensor.clone() for name, tensor in load_state_dict(*args, **options).items()}

    modeling_utils.safe_open, modeling_utils.load_state_dict = open_for_pread, load_copies
    try:
        yield
    finally:
        modeling_utils.safe_open, modeling_utils.load_state_dict = safe_open, load_state_dict


def swap_in_kernels(model: Any) -> dict[str, int]:
    """Turn on Hub kernels, and count by class the layers whose forward really changed."""

    def forwards() -> dict[Any, Any]:
        return {module: getattr(module.forward, "__func__", module.forward) for module in model.modules()}

    before = forwards()
    model.use_kernels = True
    changed = (module for module, forward in forwards().items() if forward is not before.get(module, forward))
    return dict(Counter(type(module).__name__ for module in changed))


def _report_loading(report: _Throttle) -> None:
    """Send the progress of loading to `report`, in place of transformers' progress bar."""

    def counted(weights: Any) -> Iterator[Any]:
        for done, weight in enumerate(weights):
            report(done, len(weights))
            yield weight

    def hook(make_bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return counted(args[0]) if kwargs.get("desc") == "Loading weights" else make_bar(*args, **kwargs)

    transformers_logging.set_tqdm_hook(hook)
