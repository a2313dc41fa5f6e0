"""Builds kernels.cpp on first use, and offers it as two torch operators. If that fails, callers use torch's own."""

import ctypes
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)
_SOURCE = Path(__file__).with_name("kernels.cpp")
_HEADER = _SOURCE.with_name("thread_pool.h")
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
_POINTER = ctypes.c_void_p
_SCALARS: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_float}

_library: ctypes.CDLL
loaded = False


def compiler() -> str | None:
    """The path of the C++ compiler that Inductor uses too, or None if there is none."""
    return shutil.which(os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++"))


@cache
def load() -> bool:
    """Load the kernels from the compile cache, building them first if need be. Returns whether that worked."""
    global _library, loaded
    if not (cxx := compiler()):
        return False
    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]) / "tpuchat"
    path = folder / f"kernels-{_fingerprint()}.so"
    try:
        try:
            _library = ctypes.CDLL(str(path))
        except OSError:  # Not built yet, or damaged.
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                subprocess.run([cxx, *_FLAGS, _SOURCE, "-o", f"{scratch}/kernels.so"], check=True)
                Path(scratch, "kernels.so").replace(path)
            _library = ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        log.warning("The CPU kernels could not be built", exc_info=True)
        return False
    loaded = True
    return True


def _fingerprint() -> str:
    """A hash of the source and the processor's features. Hosts with different processors may share a home folder."""
    features = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as about:
        features += next(line for line in about if line.startswith(("flags", "Features")))
    return hashlib.sha256(_SOURCE.read_bytes() + _HEADER.read_bytes() + features.encode()).hexdigest()[:16]


class _Call:
    """A kernel bound to its arguments, which it keeps alive."""

    def __init__(self, kernel: Any, *arguments: Tensor | int | float) -> None:
        self._kernel, self._kept = kernel, arguments
        self._raw = [
            _POINTER(one.data_ptr()) if isinstance(one, Tensor) else _SCALARS[type(one)](one) for one in arguments
        ]

    def __call__(self) -> None:
        self._kernel(*self._raw)


def _bind_linear(x: Tensor, weight: Tensor) -> tuple[Tensor, _Call]:
    outputs, inputs = weight.shape
    assert x.is_contiguous() and weight.is_contiguous()  # noqa: PT018
    out = torch.empty(*x.shape[:-1], outputs, dtype=torch.float32)
    kernel = _library.linear_int8 if weight.dtype == torch.int8 else _library.linear_bfloat16
    return out, _Call(kernel, x, weight, out, x.numel() // inputs, inputs, outputs)


def _bind_attention(
    queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor, scale: float
) -> tuple[Tensor, _Call]:
    """queries and the result: [1, tokens, heads, size]. keys and values: [1, kv_heads, span, size]."""
    _, tokens, heads, size = queries.shape
    _, kv_heads, span, _ = keys.shape
    assert queries.is_contiguous() and allowed.is_contiguous() and rows_are_dense(keys, values)  # noqa: PT018
    out, sizes = torch.empty_like(queries), (tokens, heads, kv_heads, span, size, keys.stride(1))
    return out, _Call(_library.attention, queries, keys, values, allowed, out, *sizes, float(scale))


def rows_are_dense(keys: Tensor, values: Tensor) -> bool:
    return keys.stride()[1:] == values.stride()[1:] and keys.stride()[2:] == (keys.shape[3], 1)


def _run(bind: Callable[..., tuple[Tensor, _Call]], *arguments: object) -> Tensor:
    out, call = bind(*arguments)
    call()
    return out


# Not torch.library.custom_op, whose checks cost more for each call than a small layer's arithmetic.
_operators = torch.library.Library("tpuchat", "DEF")
_operators.define("linear(Tensor x, Tensor weight) -> Tensor")
_operators.impl("linear", partial(_run, _bind_linear), "CPU")
_operators.impl("linear", lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
_operators.define("attention(Tensor queries, Tensor keys, Tensor values, Tensor allowed, float scale) -> Tensor")
_operators.impl("attention", partial(_run, _bind_attention), "CPU")
_operators.impl("attention", lambda queries, *_: queries.new_empty(queries.shape), "Meta")
BINDERS: dict[Any, Callable[..., tuple[Tensor, _Call]]] = {
    torch.ops.tpuchat.linear.default: _bind_linear,
    torch.ops.tpuchat.attention.default: _bind_attention,
}
