"""Whether `import torch` also imports torch_tpu, and which libtpu. This module is used before torch is imported."""

import os

from tpuchat import libtpu_env


def load_backend_only_for(device: str) -> None:
    """Skip torch_tpu, which takes seconds to import, in a process that cannot be on a TPU."""
    libtpu_env.use_own_libtpu(os.environ)
    if device in ("cpu", "cuda") or not libtpu_env.has_libtpu(os.environ):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
