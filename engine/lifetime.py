"""Makes the launcher die with the front, and the ranks with torchrun, so that none is left holding a chip unseen."""

import ctypes
import os
import signal
import sys

ENTRY_MODULE = "tpuchat.engine.entry"
PARENT_VARIABLE = "TPUCHAT_PARENT"  # The parent sets this to its own pid.
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[PARENT_VARIABLE]):  # It died while Python was starting.
        os._exit(1)
