"""Moves torch_tpu's tier 2 compile cache out of /dev/shm. This module is used before torch is imported.

Tier 3, the cache on disk, works only with tier 2 on, and torch_tpu aborts if it cannot write to tier 2. But tier 2's
root belongs to the first user who ran torch_tpu, systemd removes it when that user logs out, and a container's
/dev/shm is small. The root is fixed, and only the name of a folder under it can be set. So we give a name that climbs
out of the root, which then only has to exist.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_VARIABLE = "TORCH_TPU_TIER2_COMPILATION_CACHE"
_ROOT = Path("/dev/shm/torch_tpu_cache")
_POLL_SECONDS = 0.1


def move_to(folder: Path) -> str | None:
    """Keep tier 2 in `folder`, unless the user has named one. Returns a notice if it had to be turned off."""
    if _VARIABLE in os.environ:
        return None
    _make_root()
    if not os.access(_ROOT, os.X_OK):
        os.environ[_VARIABLE] = "disabled"
        return f"You may not enter {_ROOT}, so compiles will not be kept. To fix that, run: sudo chmod 1777 {_ROOT}"
    os.environ[_VARIABLE] = os.path.relpath(folder.resolve(), _ROOT.resolve())
    threading.Thread(target=_keep_root, daemon=True).start()
    return None


def _make_root() -> None:
    with suppress(OSError):
        _ROOT.mkdir()
        _ROOT.chmod(0o1777)  # Like /tmp, so that other users' torch_tpu can start too.


def _keep_root() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        _make_root()
