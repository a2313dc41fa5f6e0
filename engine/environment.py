"""What must be in the environment before torch is imported."""

import os
import shutil

from tpuchat import chips, paths
from tpuchat.engine import compile_cache
from tpuchat.engine.backends import tier2_cache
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
    scratch = paths.scratch_folder()
    notices = list(compile_cache.turn_on(scratch))
    if chips.on_the_bus():
        # libtpu's own choice is /tmp/tpu_logs, which belongs to the first user who ran it.
        os.environ.setdefault("TPU_LOG_DIR", str(paths.private(scratch / "libtpu-logs")))
        if notice := tier2_cache.move_to(scratch / "tier2"):
            notices.append(notice)
    return notices
