"""Describes the host that a measurement was made on."""

import os
import platform
from contextlib import suppress


def host_processor() -> str:
    name = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as cpuinfo:
        name = next(line for line in cpuinfo if line.startswith("model name")).partition(":")[2].strip()
    return f"{name}, {os.cpu_count()} logical cores"
