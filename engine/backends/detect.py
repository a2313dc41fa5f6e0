"""Which device there is, why it was chosen, and in plain words why it will not start."""

import importlib.util
import os
import re
from contextlib import suppress

import psutil
import torch

from tpuchat import chips
from tpuchat.errors import BadInput, Failure, install_hint, summarize
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware
from tpuchat.text import plural

_DOCTOR = "`tpuchat doctor` says more; --device cpu runs without the chips."
_MOST_CPU_RANKS = 16


def find_hardware(options: EngineOptions) -> tuple[list[str], Hardware]:
    """A slice's own list of hosts counts only for its chips, or when several ranks are asked for."""
    hosts = [name for given in options.hosts for name in given.split(",") if name]
    if not hosts and options.tp != 1:
        listed = [name for name in os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if name]
        if options.tp != "auto" or detect(options.device).device == "tpu":
            hosts = listed
    return hosts, detect(options.device, max(len(hosts), 1))


def detect(wanted: str, hosts: int = 1) -> Hardware:
    """Counts chips without claiming one."""
    if wanted == "cpu":
        return _cpu("--device cpu was given", hosts)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = accelerator.type if accelerator else None
    if found == "tpu" and wanted in ("auto", "tpu"):
        return _tpu(wanted, hosts)
    if wanted in ("auto", "tpu") and (present := chips.on_the_bus()):
        raise _unseen(present)
    if found == "cuda" and wanted in ("auto", "cuda"):
        return _cuda(wanted, hosts)
    if wanted == "tpu":
        raise BadInput("--device tpu was given, but this host has no TPU chip on its PCI bus.", _DOCTOR)
    if wanted == "cuda":
        why = "no GPU is visible" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise BadInput(f"--device cuda was given, but {why}.", "Check nvidia-smi and the torch build, or use the CPU.")
    return _cpu("no TPU or CUDA device was found", hosts)


def hypothetical(generation: chips.Generation) -> Hardware:
    """For planning: every size that one host offers, then whole hosts of a slice."""
    sizes = [*generation.topologies, 16, 32, 64]
    return _of_generation(generation, "--chip was given", max(generation.topologies), sizes, hosts=1)


def claim(hardware: Hardware) -> torch.device:
    if hardware.device == "cpu":
        return torch.device("cpu")
    try:
        # On a TPU that cannot start, a copy raises, where making the tensor on the device would abort the process.
        return torch.zeros(1).to(hardware.device).device
    except RuntimeError as error:
        raise start_failure(hardware.device, str(error)) from error


def start_failure(device: str, message: str) -> Failure:
    holders = chips.holders(set(re.findall(r"/dev/(?:vfio/|accel)\d+", message)))
    holders += [chips.process(int(pid)) for pid in re.findall(r"in use by process with pid (\d+)", message)]
    if holders:
        held = " and ".join(map(str, holders))
        return Failure(f"The TPU is busy: it is held by {held}.", "Wait for that process, or end it if it is yours.")
    if "already opened by another process" in message or "lockfile" in message:
        fix = "`sudo tpuchat doctor` can name another user's process."
        return Failure(f"The TPU is busy: {summarize(Exception(message))}", fix)
    return Failure(f"The {device.upper()} is there but did not start: {summarize(Exception(message))}", _DOCTOR)


def memory(device: torch.device) -> tuple[int | None, int | None]:
    """Bytes in use and in all, or None for what the device does not report."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss, psutil.virtual_memory().total
    with suppress(RuntimeError):
        free, total = torch.accelerator.get_memory_info(device.index)
        if total:
            return total - free, total
    return None, None


def _tpu(wanted: str, hosts: int) -> Hardware:
    name = torch.tpu.get_device_name().removeprefix("TPU ")  # type: ignore[attr-defined]
    generation = chips.GENERATIONS.get(name)
    if generation is None:
        raise Failure(f"This version of tpuchat does not know the chip {name!r}.", "Upgrade tpuchat.")
    count = torch.accelerator.device_count()
    reason = "--device tpu was given" if wanted == "tpu" else f"{plural(count, 'TPU chip')} found"
    sizes = [count * hosts] if hosts > 1 else [size for size in generation.topologies if size <= count]
    return _of_generation(generation, reason, count, sizes, hosts)


def _of_generation(generation: chips.Generation, reason: str, count: int, sizes: list[int], hosts: int) -> Hardware:
    return Hardware(
        device="tpu",
        name=f"TPU {generation.name}",
        reason=reason,
        count=count,
        hosts=hosts,
        memory_bytes=generation.memory_bytes,
        tp_sizes=sizes,
        topology=generation.topologies.get(count, ""),
        bytes_per_second=generation.bytes_per_second,
    )


def _unseen(present: list[chips.Chip]) -> Failure:
    has = f"This host has {plural(len(present), f'TPU {present[0].generation.name} chip')}"
    if importlib.util.find_spec("torch_tpu") is None:
        return Failure(
            f"{has}, but torch_tpu is not installed.", f"Give --device cpu to run without them. {install_hint('tpu')}"
        )
    if not any(chip.node for chip in present):
        return Failure(f"{has}, but none has a node in /dev/vfio.", _DOCTOR)
    return Failure(f"{has}, but torch sees none.", _DOCTOR)


def _cuda(wanted: str, hosts: int) -> Hardware:
    count, properties = torch.cuda.device_count(), torch.cuda.get_device_properties(0)
    kilohertz, bits = getattr(properties, "memory_clock_rate", 0), getattr(properties, "memory_bus_width", 0)
    return Hardware(
        device="cuda",
        name=properties.name,
        reason="--device cuda was given" if wanted == "cuda" else f"no TPU, and {plural(count, 'GPU')} found",
        count=count,
        hosts=hosts,
        memory_bytes=properties.total_memory,
        tp_sizes=[hosts * ranks for ranks in range(1, count + 1)],
        bytes_per_second=2 * 1000 * kilohertz * bits / 8 or None,  # Double data rate.
    )


def _cpu(reason: str, hosts: int) -> Hardware:
    return Hardware(
        device="cpu",
        name="CPU",
        reason=reason,
        count=1,
        hosts=hosts,
        memory_bytes=psutil.virtual_memory().total,
        tp_sizes=[hosts * ranks for ranks in range(1, _MOST_CPU_RANKS + 1)],
    )
