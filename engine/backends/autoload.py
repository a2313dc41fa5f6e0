"""Whether `import torch` also imports torch_tpu, and which libtpu. This module is used before torch is imported."""

import importlib.util
import os

from tpuchat import libtpu_env


def load_backend_only_for(device: str) -> None:
    """Skip torch_tpu, which takes seconds to import, in a process that cannot be on a TPU."""
    libtpu_env.use_own_libtpu(os.environ)
    if device in ("cpu", "cuda") or not has_libtpu():  # With no libtpu, torch_tpu would abort the process.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


def has_libtpu() -> bool:
    return "TPU_LIBRARY_PATH" in os.environ or importlib.util.find_spec("libtpu") is not None
