"""The specifications of each TPU generation, and this host's chips as sysfs and procfs show them.

Nothing here opens a chip, so it is safe to call while another process is using them.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

GIB = 1024**3
GOOGLE_PCI_VENDOR = "0x1ae0"


@dataclass(frozen=True)
class Generation:
    name: str
    pci_id: str
    memory_bytes: int  # For each device that torch sees. A v7 chip is two devices.
    bytes_per_second: float  # The HBM bandwidth.
    topologies: dict[int, str]  # The topology for each number of ranks that one host can run.


_CUBE = {1: "1x1x1", 2: "1x2x1", 4: "2x2x1", 8: "2x2x2"}
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4"}
GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", "0x005e", 32 * GIB, 1200e9, _CUBE),
        Generation("v5e", "0x0063", 16 * GIB, 820e9, _FLAT),
        Generation("v5p", "0x0062", 95 * GIB, 2765e9, _CUBE),
        Generation("v6e", "0x006f", 32 * GIB, 1638e9, _FLAT),
        Generation("v7", "0x0076", 96 * GIB, 3690e9, {2: "1x1x1x2", 4: "1x2x1x2", 8: "2x2x1x2"}),
    )
}


@dataclass(frozen=True)
class Chip:
    generation: Generation
    node: str | None  # The device node, such as /dev/vfio/0. None if the driver has not created one.


@dataclass(frozen=True)
class Holder:
    """A process that has a chip or a lock file open."""

    pid: int
    command: str

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.command})"


def on_the_bus(root: Path = Path("/")) -> list[Chip]:
    """Return the TPU devices on this host's PCI bus."""
    by_id = {generation.pci_id: generation for generation in GENERATIONS.values()}
    chips = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError):
            generation = by_id.get((device / "device").read_text().strip())
            if generation and (device / "vendor").read_text().strip() == GOOGLE_PCI_VENDOR:
                node = f"dev/vfio/{(device / 'iommu_group').resolve().name}"
                chips.append(Chip(generation, f"/{node}" if (root / node).exists() else None))
    return chips


def holders(files: set[str], root: Path = Path("/")) -> list[Holder]:
    """Return the other processes that have one of `files` open. Only root can see other users' processes."""
    return [
        process(int(folder.name), root)
        for folder in sorted(root.glob("proc/[0-9]*"))
        if files and int(folder.name) != os.getpid() and not files.isdisjoint(_open_files(folder))
    ]


def process(pid: int, root: Path = Path("/")) -> Holder:
    """Look up the command line of a process."""
    try:
        command = (root / f"proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        command = ""
    return Holder(pid, command.strip()[:120] or "command unknown")


def _open_files(process_folder: Path) -> Iterator[str]:
    with suppress(OSError):
        for descriptor in (process_folder / "fd").iterdir():
            with suppress(OSError):
                yield os.readlink(descriptor)
