"""The real torch_tpu runtime with no chip, and the real libtpu compiler with no chip. See docs/development.md."""

import importlib.util
import os
import platform
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
WHEELS_EXIST = sys.platform == "linux" and platform.machine() == "x86_64"
HAS_LIBTPU = importlib.util.find_spec("libtpu") is not None


def _package_folder(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def build(folder):
    headers = _package_folder("xla_plugins.xla_cpu_pjrt") / "include"
    common = ["g++", "-std=c++17", "-O1", f"-I{headers}"]
    subprocess.run([*common, "-shared", "-fPIC", HERE / "plugin.cpp", "-o", folder / "plugin.so", "-ldl"], check=True)
    subprocess.run([*common, HERE / "compile_for_chip.cpp", "-o", folder / "compile_for_chip", "-ldl"], check=True)
    return folder


def without_network():
    """A command prefix that leaves a process no network at all, where the system allows it."""
    allowed = subprocess.run("unshare -n true", shell=True, capture_output=True).returncode == 0
    return ["unshare", "-n"] if allowed else []


def made_up_host(root, pci_id="0x006f", chips=4, nodes=None):
    """Write the sysfs and /dev of a host, by default with four v6e chips. It has a network card of the same vendor."""
    (root / "dev/vfio").mkdir(parents=True)
    (root / "tmp").mkdir()
    for number, device_id in enumerate([pci_id] * chips + ["0x0042"]):
        (device := root / f"sys/bus/pci/devices/0000:00:0{number}.0").mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{device_id}\n")
        (device / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{number}")
        if number < (chips if nodes is None else nodes):
            (root / f"dev/vfio/{number}").touch()
    return root


@dataclass
class Simulator:
    built: Path
    folder: Path
    threads: int = 8

    def __post_init__(self):
        made_up_host(self.folder, "0x0062")

    @property
    def environment(self):
        return {
            "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(HERE.parents[1])]),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
            # The CPU plugin frees buffers on its worker threads, where that waits for launches that are still queued.
            # With a thread for each core, a few launches in a row can leave none to run them.
            "PJRT_NPROC": str(self.threads),
            "TPU_LIBRARY_PATH": str(self.built / "plugin.so"),
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_SIM_CPU_PLUGIN": str(_package_folder("xla_plugins.xla_cpu_pjrt") / "xla_cpu_pjrt.so"),
            "TPU_SIM_FOLDER": str(self.folder),
            "TPU_SIM_TRACE": str(self.folder / "trace"),
        }

    def libtpu_environment(self, rank=0):
        """The variables as they were when this rank last started the plugin."""
        return dict(one.split("=", 1) for one in (self.folder / f"environment-{rank}").read_text().split("\0")[:-1])

    def take_counts(self, rank=None):
        """What happened below torch_tpu since the last call: how often, and under `EVENT_bytes`, how many bytes."""
        trace = self.folder / "trace"
        counts = Counter()
        for line in trace.read_text().splitlines() if trace.exists() else []:
            by, event, size = line.split()
            if rank in (None, int(by)):
                counts.update({event: 1, f"{event}_bytes": int(size)})
        trace.unlink(missing_ok=True)
        return counts
