"""Whether `import torch` also imports torch_tpu. This module is used before torch is imported."""

import os


def load_backend_only_for(device: str) -> None:
    """Skip torch_tpu, which takes seconds to import, in a process that cannot be on a TPU."""
    if device in ("cpu", "cuda"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
