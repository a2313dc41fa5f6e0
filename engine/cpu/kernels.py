"""Builds kernels.cpp on first use, and offers it as two torch operators. Without it, callers take torch's own."""

import ctypes
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)
_SOURCE = Path(__file__).with_name("kernels.cpp")
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_int64

_library: ctypes.CDLL
loaded = False


def compiler() -> str | None:
    """The one that Inductor will use too."""
    return shutil.which(os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++"))


@cache
def load(folder: Path) -> bool:
    global _library, loaded
    if not (cxx := compiler()):
        return False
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
    _library.linear.argtypes = [_POINTER] * 3 + [_SIZE] * 3
    _library.attention.argtypes = [_POINTER] * 5 + [_SIZE] * 6 + [ctypes.c_float]
    loaded = True
    return True


def _fingerprint() -> str:
    """A build is for one source and one kind of processor, and a home folder may be shared by several."""
    features = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as about:
        features += next(line for line in about if line.startswith(("flags", "Features")))
    return hashlib.sha256(_SOURCE.read_bytes() + features.encode()).hexdigest()[:16]


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    outputs, inputs = weight.shape
    out = torch.empty(*x.shape[:-1], outputs, dtype=torch.float32)
    _library.linear(x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.numel() // inputs, inputs, outputs)
    return out


def _attention(queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor, scale: float) -> Tensor:
    """queries and the result: [1, tokens, heads, size]. keys and values: [1, kv_heads, span, size]."""
    queries, allowed = queries.contiguous(), allowed.contiguous()
    _, tokens, heads, size = queries.shape
    _, kv_heads, span, _ = keys.shape
    if keys.stride() != values.stride() or keys.stride()[2:] != (size, 1):
        keys, values = keys.contiguous(), values.contiguous()
    out = torch.empty_like(queries)
    pointers = (queries.data_ptr(), keys.data_ptr(), values.data_ptr(), allowed.data_ptr(), out.data_ptr())
    _library.attention(*pointers, tokens, heads, kv_heads, span, size, keys.stride(1), scale)
    return out


# Not torch.library.custom_op, whose checks cost more for each call than a small layer's arithmetic.
_operators = torch.library.Library("tpuchat", "DEF")
_operators.define("linear(Tensor x, Tensor weight) -> Tensor")
_operators.impl("linear", _linear, "CPU")
_operators.impl("linear", lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
_operators.define("attention(Tensor queries, Tensor keys, Tensor values, Tensor allowed, float scale) -> Tensor")
_operators.impl("attention", _attention, "CPU")
_operators.impl("attention", lambda queries, *_: queries.new_empty(queries.shape), "Meta")
