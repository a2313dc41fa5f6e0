"""Explains why torch cannot use an NVIDIA GPU that this host has, so that the CPU is never taken silently."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tpuchat.errors import pip
from tpuchat.protocol.records import Problem

_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"  # NVIDIA also makes bridges, sound cards and network cards.
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # By the major version of CUDA.


def why_unused(torch_cuda: str | None, environ: Mapping[str, str], root: Path = Path("/")) -> Problem | None:
    """Given that torch sees no GPU, say why. `torch_cuda` is `torch.version.cuda`. Return None if the host has none.

    The cause is a clause to put after "but", and the fix is a shell command.
    """
    if not is_present(root):
        return None
    if torch_cuda is None:
        return Problem("this torch was built without CUDA", _reinstall_torch())
    if (driver := _driver_version(root)) is None:
        return Problem("its driver is not loaded", "sudo ubuntu-drivers install && sudo reboot")
    if driver < (oldest := _OLDEST_DRIVERS.get(torch_cuda.partition(".")[0], 0)):
        cause = f"its driver is version {driver}, and this torch, built for CUDA {torch_cuda}, needs {oldest} or newer"
        if driver >= _OLDEST_DRIVERS["12"]:
            return Problem(cause, _reinstall_torch("--index-url", "https://download.pytorch.org/whl/cu126"))
        return Problem(cause, f"sudo apt install -y nvidia-driver-{oldest}-server && sudo reboot")
    if "CUDA_VISIBLE_DEVICES" in environ:
        return Problem("CUDA_VISIBLE_DEVICES hides it", "unset CUDA_VISIBLE_DEVICES")
    return Problem("torch cannot start CUDA", "nvidia-smi")


def is_present(root: Path = Path("/")) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_PCI_VENDOR
            if is_nvidia and (device / "class").read_text().startswith(_DISPLAY_CLASS):
                return True
    return (root / "dev/nvidiactl").exists()  # A sandbox may hide the PCI bus.


def _driver_version(root: Path) -> int | None:
    with suppress(OSError):
        if version := re.search(r"\s(\d{3,})\.\d+", (root / "proc/driver/nvidia/version").read_text()):
            return int(version[1])
    return None


def _reinstall_torch(*options: str) -> str:
    from importlib.metadata import version

    return pip("install", "--force-reinstall", f"torch=={version('torch').partition('+')[0]}", *options)
