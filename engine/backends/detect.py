"""Finding out which hardware this host has, and choosing the device, without claiming any of it."""

import importlib.util
import os

import psutil
import torch
from msgspec.structs import replace

from tpuchat import chips, gpus, libtpu_env
from tpuchat.engine.backends.base import SEE_THE_DOCTOR
from tpuchat.errors import BadInput, Failure, install_hint
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Hardware
from tpuchat.text import plural

_MOST_CPU_RANKS = 16


def find_hardware(options: EngineOptions) -> tuple[list[str], Hardware]:
    """Return the hosts of the slice, if there is one, and the hardware.

    TPU_WORKER_HOSTNAMES is used only when the model will run on TPUs, or when several ranks are asked for.
    """
    hosts = chips.split_hosts(",".join(options.hosts))
    if not hosts and options.tp != 1 and (options.tp != "auto" or detect(options.device).device == "tpu"):
        hosts = chips.slice_hosts(os.environ)
    return hosts, detect(options.device, max(len(hosts), 1))


def detect(wanted: str, hosts: int = 1) -> Hardware:
    """Choose the device. One that is asked for and missing, or present and broken, is an error and never the CPU."""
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
        raise BadInput("--device tpu was given, but this host has no TPU chip on its PCI bus.", SEE_THE_DOCTOR)
    unused_gpu = gpus.why_unused(torch.version.cuda, os.environ)
    if wanted == "cuda" and unused_gpu:
        raise BadInput(f"--device cuda was given, but {unused_gpu.cause}.", f"Run: {unused_gpu.fix}")
    if wanted == "cuda":
        why = "no GPU is visible" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise BadInput(f"--device cuda was given, but {why}.", "Check nvidia-smi and the torch build, or use the CPU.")
    if unused_gpu:
        reason = f"this host has an NVIDIA GPU, but {unused_gpu.cause}. `tpuchat doctor` gives the fix"
        return replace(_cpu(reason, hosts), is_fallback=True)
    return _cpu("no TPU or CUDA device was found", hosts)


def hypothetical(generation: chips.Generation) -> Hardware:
    """Hardware to plan for without having it. It offers every group size of one host, and slices of whole hosts."""
    sizes = [*generation.topologies, 16, 32, 64]
    return _of_generation(generation, "--chip was given", max(generation.topologies), sizes, hosts=1)


def _tpu(wanted: str, hosts: int) -> Hardware:
    name = torch.tpu.get_device_name().removeprefix("TPU ")  # type: ignore[attr-defined]
    generation = chips.GENERATIONS.get(name)
    if generation is None:
        raise Failure(f"This version of tpuchat does not know the chip {name!r}.", "Upgrade tpuchat.")
    visible = list(chips.visible_nodes(chips.on_the_bus(), os.environ))
    count = len(visible)  # torch counts the hidden ones too.
    found = "found" if count == torch.accelerator.device_count() else "visible"
    reason = "--device tpu was given" if wanted == "tpu" else f"{plural(count, 'TPU chip')} {found}"
    sizes = [count * hosts] if hosts > 1 else [size for size in generation.topologies if size <= count]
    return replace(_of_generation(generation, reason, count, sizes, hosts), chip_numbers=visible)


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
    """Explain why torch does not see the chips that are on the PCI bus."""
    has = f"This host has {plural(len(present), f'TPU {present[0].generation.name} chip')}"
    has_torch_tpu = importlib.util.find_spec("torch_tpu") is not None
    if not (has_torch_tpu and libtpu_env.has_libtpu(os.environ)):
        fix = f"Give --device cpu to run without them. {install_hint('tpu')}"
        return Failure(f"{has}, but {'libtpu' if has_torch_tpu else 'torch_tpu'} is not installed.", fix)
    if not any(chip.node for chip in present):
        return Failure(f"{has}, but none has a node in /dev/vfio.", SEE_THE_DOCTOR)
    return Failure(f"{has}, but torch sees none.", SEE_THE_DOCTOR)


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
