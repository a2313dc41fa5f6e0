"""Run as a script on the simulator: build programs as the engine does, and keep what torch_tpu hands to PJRT.

The model has its full size but no weights. The simulator writes each program to a folder and refuses to compile it.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers import StaticCache

from benchmarks.tpu_cost import models
from benchmarks.tpu_cost.programs import Request
from tpuchat.engine.backends.step import Shape
from tpuchat.engine.backends.tpu.backend import TpuBackend
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.runtime.cache_layout import ExampleCache
from tpuchat.engine.runtime.kv_cache import KVCache
from tpuchat.engine.runtime.model_runner import ModelRunner
from tpuchat.engine.runtime.span_cache import empty_layers


class WeightlessTpu(TpuBackend):
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)  # torch_tpu allocates nothing until it is used.


def weightless_model(request: Request) -> tuple[Any, Any]:
    """The model on the TPU, and a cache that it has filled on the meta device to show the shapes."""
    model = models.on_meta_device(request.model, request.layers)
    example = ExampleCache(model.config)
    model(input_ids=torch.zeros((1, 1), dtype=torch.long, device="meta"), cache=example, use_cache=True)
    model.to_empty(device="tpu").tie_weights()
    return model, example


def build_tpuchat(request: Request, model: Any, example: Any, backend: TpuBackend) -> None:
    cache = KVCache(empty_layers(model.config, request.context), example, backend, request.context)
    runner = ModelRunner(model, cache, backend, request.context, model.config.get_text_config().vocab_size)
    shape = Shape("decode" if request.tokens == 1 else "prefill", request.tokens, request.span)
    if request.path == "fast":
        runner.builder.compile_fast(shape, ControlGroup()).finish()
    else:
        runner.builder.compile_plain(shape).finish()()


def build_static_generate(request: Request, model: Any, example: Any, backend: TpuBackend) -> None:
    """The decode step of `generate(cache_implementation="static")`, compiled as generate() compiles it."""
    cache = StaticCache(config=model.config, max_cache_len=request.context)
    for layer, filled in zip(cache.layers, example.layers, strict=True):
        layer.keys, layer.values = (
            backend.zeros((*rows.shape[:2], layer.max_cache_len, rows.shape[3]), rows.dtype)
            for rows in (filled.keys, filled.values)
        )
        layer.cumulative_length = backend.zeros((), torch.long)
        layer.device, layer.is_initialized = backend.device, True
    token, position = backend.zeros((1, 1), torch.long), backend.zeros((1, 1), torch.long)
    model.get_compiled_call(None)(input_ids=token, position_ids=position, cache=cache, logits_to_keep=1)


def capture(build: Callable[[], None], target: Path) -> None:
    dump = Path(os.environ["TPU_SIM_DUMP"])
    try:
        build()
    except Exception:  # Either the simulator's refusal, however Dynamo or the backend has wrapped it, or a real fault.
        if not any(dump.iterdir()):
            raise
    [program] = dump.glob("*.mlirbc")
    program.with_suffix(".options").replace(target.with_suffix(".options"))
    program.replace(target)


def main(folder: Path, requests: list[Request]) -> None:
    torch.set_grad_enabled(False)
    backend = WeightlessTpu()
    backend.claim()
    for request in requests:
        model, example = weightless_model(request)
        build = build_static_generate if request.path == "guide" else build_tpuchat
        torch._dynamo.reset()
        capture(partial(build, request, model, example, backend), folder / request.file_name)


if __name__ == "__main__":
    _, target_folder, encoded = sys.argv
    del sys.argv[1:]  # torch_tpu parses sys.argv as it starts.
    main(Path(target_folder), msgspec.json.decode(encoded, type=list[Request]))
    os._exit(0)  # A normal exit would try to materialize the weights.
