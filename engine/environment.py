"""What must be in the environment before torch is imported."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

from tpuchat import paths, text
from tpuchat.protocol.options import EngineOptions

CACHE_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "graphs", "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": "xla"}
_LEAST_FREE_BYTES = 200 * 1024**2


def start_logging() -> None:
    rank = f" rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    logging.basicConfig(format=f"%(asctime)s{rank} %(name)s: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tpuchat").setLevel(logging.INFO)


def prepare(options: EngineOptions) -> list[str]:
    """Returns notices."""
    if options.device in ("cpu", "cuda"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Keeps torch_tpu, and its seconds of import, out.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    shutil.rmtree(scratch_folder())
    notices = []
    for variable, name in CACHE_VARIABLES.items():
        folder = Path(os.environ.setdefault(variable, str(paths.compile_cache_folder() / name)))
        if trouble := _trouble_with(folder):  # torch_tpu would abort the process.
            os.environ[variable] = str(scratch_folder() / name)
            notices.append(f"The compile cache {folder} {trouble}, so this run's compiles will not be kept.")
    return notices


def scratch_folder() -> Path:
    """For this engine alone. The next one empties it."""
    return paths.private(paths.run_folder() / "scratch")


def kernel_folder() -> Path:
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]) / "tpuchat"


def _trouble_with(folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return f"is on a disk with only {text.size(free)} free" if free < _LEAST_FREE_BYTES else ""
