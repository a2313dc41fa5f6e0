"""What must be in the environment before torch is imported."""

import os
import shutil

from tpuchat import paths
from tpuchat.engine import compile_cache
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.engine.backends.libtpu_flags import set_libtpu_flags
from tpuchat.protocol.options import EngineOptions


def prepare(options: EngineOptions) -> list[str]:
    """Set the environment and turn the compile caches on. Returns notices for the user."""
    load_backend_only_for(options.device)
    set_libtpu_flags(options)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default torch's threads spin for milliseconds when they wait, and on a busy host each spins away the time that
    # another needs in order to finish.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    shutil.rmtree(paths.scratch_folder())
    return list(compile_cache.turn_on(paths.scratch_folder()))
