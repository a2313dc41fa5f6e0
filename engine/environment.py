"""What must be in the environment before torch is imported."""

import logging
import os
import shutil
from pathlib import Path

from tpuchat import paths
from tpuchat.engine import compile_cache
from tpuchat.protocol.options import EngineOptions


def start_logging() -> None:
    rank = f" rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    logging.basicConfig(format=f"%(asctime)s{rank} %(name)s: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tpuchat").setLevel(logging.INFO)


def load_backend_only_for(device: str) -> None:
    """Keeps torch_tpu, and its seconds of import, out of work that cannot be on a TPU."""
    if device in ("cpu", "cuda"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


def prepare(options: EngineOptions) -> list[str]:
    """Returns notices."""
    load_backend_only_for(options.device)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    shutil.rmtree(paths.scratch_folder())
    return list(compile_cache.turn_on(paths.scratch_folder()))


def kernel_folder() -> Path:
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]) / "tpuchat"
