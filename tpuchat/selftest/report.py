"""The report, which is meant to be pasted in public and so must not identify the host or its user."""

import getpass
import importlib.metadata
import os
import platform
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from tpuchat import chips, gpus, tcmalloc, text
from tpuchat.bench.host import host_processor

_PACKAGES = ("tpuchat", "torch", "transformers", "torch_tpu", "libtpu")
_TPU_VARIABLE = re.compile(r"(TORCH_|LIB)?TPU_|XLA_|PJRT_")
_SECRET_VARIABLE = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 8  # Shorter values, such as "false", are switches.


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str
    seconds: float
    skipped: bool = False  # Such a check is also `ok`.


class Report(Struct, frozen=True):
    host: dict[str, str]
    versions: dict[str, str]
    checks: list[Check]
    notices: list[str]  # The engine's.


def describe_host() -> dict[str, str]:
    system = platform.system()
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    kernel = platform.release().partition("-")[0]  # The rest is its builder's, and may be a name.
    if present := chips.on_the_bus():
        accelerator = f"{len(present)} × TPU {present[0].generation.name}"
    else:
        accelerator = "NVIDIA GPU" if gpus.is_present() else "none"
    return {
        "accelerator": accelerator,
        "processor": host_processor(),
        "memory": text.size(psutil.virtual_memory().total),
        "system": f"{system}, kernel {kernel}",
        "tcmalloc": "installed" if tcmalloc.installed() else "not installed",
        "variables": ", ".join(sorted(filter(_TPU_VARIABLE.match, os.environ))) or "none",  # Never their values.
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def anonymized(message: str) -> str:
    """Remove what may identify the host or a user, or be a secret, from a message that any library may have written."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            message = message.replace(value, "<secret>")
    message = re.sub(
        r"(pid \d+) \(.*", r"\1.", message, flags=re.DOTALL
    )  # Another process's command line may hold anything.
    message = re.sub(r"(?<![\w/])/(?!dev/|sys/|proc/)(?:[^\s/]+/)+", ".../", message)  # Keep only a file's own name.
    message = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", message)
    for name, placeholder in _own_names():
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, message)
    return message


def _own_names() -> list[tuple[str, str]]:
    host = socket.gethostname()
    users = [Path.home().name, os.environ.get("SUDO_USER", "")]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        users.append(getpass.getuser())
    names = [(host, "<host>"), (host.partition(".")[0], "<host>"), *((user, "<user>") for user in users)]
    return [(name, placeholder) for name, placeholder in names if name]
