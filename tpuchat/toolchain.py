"""What torch.compile needs on a CPU or GPU, besides a compiler. On a TPU it needs neither."""

import sys
import sysconfig
from pathlib import Path

INSTALL_HEADERS = f"sudo apt install -y python{sys.version_info.major}.{sys.version_info.minor}-dev"


def has_python_headers() -> bool:
    """Inductor and Triton build extension modules, and Debian and Ubuntu package Python.h apart from Python."""
    return Path(sysconfig.get_path("include"), "Python.h").is_file()
