"""The specifications of each TPU generation, and this host's chips as sysfs and procfs show them.

Nothing here opens a chip, so it is safe to call while another process is using them.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tpuchat.errors import BadInput
from tpuchat.text import one_line

GIB = 1024**3
VISIBILITY_VARIABLES = ("TPU_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")  # If both are set, the first one counts.
GOOGLE_PCI_VENDOR = "0x1ae0"
TPUCHAT_ENGINE = "a tpuchat engine"  # Stands in for its long command line.


@dataclass(frozen=True)
class Generation:
    name: str
    pci_id: str
    memory_bytes: int  # The HBM that libtpu offers to programs, for each device that torch sees.
    bytes_per_second: float  # The HBM bandwidth.
    topologies: dict[int, str]  # The topology for each number of ranks that one host can run.
    slice_topologies: dict[int, str]  # The usual TORCH_TPU_TOPOLOGY for each number of ranks on several hosts.
    devices_per_chip: int = 1


_CUBE = {1: "1x1x1", 2: "1x2x1", 4: "2x2x1", 8: "2x2x2"}
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4"}
_CUBE_SLICES = {8: "2,2,2", 16: "2,2,4", 32: "2,4,4", 64: "4,4,4", 128: "4,4,8", 256: "4,8,8"}
_FLAT_SLICES = {8: "2,4,1", 16: "4,4,1", 32: "4,8,1", 64: "8,8,1", 128: "8,16,1", 256: "16,16,1"}
_V7 = {1: "1x1x1x1", 2: "1x1x1x2", 4: "1x2x1x2", 8: "2x2x1x2"}
_V7_SLICES = {2 * chip_count: f"{topology},2" for chip_count, topology in _CUBE_SLICES.items()}
GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", "0x005e", int(30.75 * GIB), 1200e9, _CUBE, _CUBE_SLICES),
        Generation("v5e", "0x0063", int(15.75 * GIB), 820e9, _FLAT, _FLAT_SLICES),
        Generation("v5p", "0x0062", 95 * GIB, 2765e9, _CUBE, _CUBE_SLICES),
        Generation("v6e", "0x006f", int(31.24 * GIB), 1638e9, _FLAT, _FLAT_SLICES),
        Generation("v7", "0x0076", int(94.75 * GIB), 3690e9, _V7, _V7_SLICES, devices_per_chip=2),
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


def nodes_of(present: list[Chip]) -> dict[int, str]:
    """Return the node of each usable chip, by its index. We assume that libtpu numbers them in PCI order."""
    return dict(enumerate(chip.node for chip in present if chip.node))


def visible_nodes(present: list[Chip], environ: Mapping[str, str]) -> dict[int, str]:
    """Like `nodes_of`, but without the chips that the user has hidden."""
    nodes = nodes_of(present)
    if not (name := next(filter(environ.get, VISIBILITY_VARIABLES), None)):
        return nodes
    listed = [entry.strip() for entry in environ[name].split(",") if entry.strip()]
    if not listed or len(set(listed)) < len(listed) or not set(listed) <= set(map(str, nodes)):
        cause = f"{name} is {one_line(environ[name], 60)!r}, and this host's chips are {', '.join(map(str, nodes))}."
        raise BadInput(cause, f"List some of those, each once and with commas between, or run: unset {name}")
    return {index: nodes[index] for index in sorted(map(int, listed))}


def choice_in(environment: Mapping[bytes, bytes]) -> bytes | None:
    """Return the chips that an environment asks for, as it lists them, or None if it leaves the choice open."""
    return next(filter(None, (environment.get(name.encode()) for name in VISIBILITY_VARIABLES)), None)


def named(indices: list[int]) -> str:
    """Name some chips, as in "chip 2" or "chips 2, 3"."""
    return f"{'chips' if len(indices) > 1 else 'chip'} {', '.join(map(str, indices))}"


def split_hosts(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def slice_hosts(environ: Mapping[str, str]) -> list[str]:
    """Return the hosts that TPU_WORKER_HOSTNAMES lists, or none if it holds a warning, as it may on Kaggle."""
    names = split_hosts(environ.get("TPU_WORKER_HOSTNAMES", ""))
    return [] if any(" " in name for name in names) else names


def holders(files: set[str], root: Path = Path("/")) -> list[Holder]:
    """Return the other processes that have one of `files` open. Only root can see other users' processes."""
    return [
        describe_process(int(folder.name), root)
        for folder in sorted(root.glob("proc/[0-9]*"))
        if files and int(folder.name) != os.getpid() and not files.isdisjoint(_open_files(folder))
    ]


def describe_process(pid: int, root: Path = Path("/")) -> Holder:
    """Look up the command line of a process."""
    try:
        command = (root / f"proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        command = ""
    if "tpuchat.engine" in command:
        return Holder(pid, TPUCHAT_ENGINE)
    return Holder(pid, one_line(command, 120) or "command unknown")


def _open_files(process_folder: Path) -> Iterator[str]:
    with suppress(OSError):
        for descriptor in (process_folder / "fd").iterdir():
            with suppress(OSError):
                yield os.readlink(descriptor)
