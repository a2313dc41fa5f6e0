"""Checks the installed packages, and the devices that torch sees."""

import importlib.metadata
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from tpuchat import chips, gpus, libtpu_env, text
from tpuchat.doctor.findings import Finding
from tpuchat.errors import install_command, pip

_PROBE_TIMEOUT_SECONDS = 120
_ANSWER = "tpuchat-probe "
# This script imports torch and counts the devices, neither of which opens a chip.
_PROBE = f"""
import json, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import torch
found = torch.accelerator.current_accelerator(check_available=True)
usable = found is not None and found.type in ("tpu", "cuda")
seen = [found.type, torch.accelerator.device_count()] if usable else ["cpu", 0]
print({_ANSWER!r} + json.dumps([*seen, torch.version.cuda]), flush=True)
"""


class TorchProbe(NamedTuple):
    """The devices that torch sees, or why it cannot be imported."""

    device: str | None
    chips: int | None
    cuda_version: str | None = None  # What torch was built for.
    failure: str = ""
    fix: str = ""


def versions(on_tpu: bool) -> Iterator[Finding]:
    """Check the installed packages against the version ranges that tpuchat and torch_tpu declare."""
    in_range, extra = {}, {"extra": "tpu" if on_tpu else ""}
    for package in ("tpuchat", "torch_tpu") if on_tpu and _installed("torch_tpu") else ("tpuchat",):
        for requirement in map(Requirement, importlib.metadata.requires(package) or []):
            if requirement.marker and not requirement.marker.evaluate(extra):
                continue
            version = _installed(requirement.name)
            if version and requirement.specifier.contains(version, prereleases=True):
                in_range[requirement.name] = version
                continue
            state = f"{version} is installed" if version else "it is not installed"
            wanted = f"{requirement.name}{requirement.specifier}"
            level = (
                "warning"
                if version and not requirement.name.startswith(("torch", "transformers", "libtpu"))
                else "error"
            )
            yield Finding(level, "versions", f"{package} needs {wanted}, and {state}.", pip("install", wanted))  # type: ignore[arg-type]
    if _installed("torch_xla"):
        message = "torch_xla is installed beside torch. It pins another libtpu than torch_tpu does."
        yield Finding("warning", "versions", message, pip("uninstall", "torch_xla"))
    if main := [
        f"{name} {in_range[name]}" for name in ("torch", "transformers", "torch_tpu", "libtpu") if name in in_range
    ]:
        yield Finding("ok", "versions", f"In range: {', '.join(main)}.")


def probe_torch(environ: Mapping[str, str]) -> TorchProbe:
    """Ask torch which devices it sees. This runs in a subprocess, since a bad setting makes `import torch` abort."""
    settings = dict(environ) | {"TPU_SKIP_MDS_QUERY": "1", "TPU_LOG_DIR": "disabled"}
    settings.pop("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", None)  # torch_tpu would make the folder.
    libtpu_env.use_own_libtpu(settings)
    if not libtpu_env.has_libtpu(settings):  # The engine does the same.
        settings["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    command, by_hand = [sys.executable, "-P", "-B", "-c", _PROBE], f"{shlex.quote(sys.executable)} -c 'import torch'"
    try:
        done = subprocess.run(
            command, env=settings, capture_output=True, errors="replace", timeout=_PROBE_TIMEOUT_SECONDS, input=""
        )
    except subprocess.TimeoutExpired:
        return TorchProbe(None, None, failure=f"did not finish in {_PROBE_TIMEOUT_SECONDS} s", fix=by_hand)
    if _ANSWER in done.stdout:
        return TorchProbe(*json.loads(done.stdout.rpartition(_ANSWER)[2].splitlines()[0]))
    lines = done.stderr.strip().splitlines()
    fatal = [line.partition("] ")[2] for line in lines if re.match(r"F\d{4}", line)]
    reason = "".join(fatal[:1] or lines[-1:])
    how = "aborts" if fatal or done.returncode < 0 else "fails"
    fix = "unset TPU_LIBRARY_PATH" if "TPU_LIBRARY_PATH" in environ else by_hand
    return TorchProbe(None, None, failure=f"{how}: {text.one_line(reason, 300)}", fix=fix)


def chips_seen(torch: TorchProbe, present: list[chips.Chip]) -> Finding:
    """Compare the chips that torch sees with those on the PCI bus."""
    on_bus = text.plural(len(present), f"TPU {present[0].generation.name} device") if present else "no TPU"
    if torch.failure:
        return Finding("error", "torch", f"The PCI bus has {on_bus}, and `import torch` {torch.failure}", torch.fix)
    seen = torch.chips if torch.device == "tpu" else 0
    message = f"The PCI bus has {on_bus}, and torch sees {seen or 'none'}."
    if present and not seen and not (_installed("torch_tpu") and _installed("libtpu")):
        return Finding("error", "chips", message, install_command("tpu"))
    if (seen or 0) < len(present):
        has_nodes = all(chip.node for chip in present)  # If not, the finding on permissions gives the cause.
        fix = "unset TORCH_DEVICE_BACKEND_AUTOLOAD" if has_nodes else "ls -l /dev/vfio"
        return Finding("warning" if seen else "error", "chips", message, fix)
    used = {"tpu": "", "cuda": f" Models will run on {text.plural(torch.chips or 0, 'GPU')}."}
    return Finding("ok", "chips", message + used.get(torch.device or "", " Models will run on the CPU."))


def unused_gpu(torch: TorchProbe, environ: Mapping[str, str], root: Path) -> Iterator[Finding]:
    if torch.device == "cpu" and (why := gpus.why_unused(torch.cuda_version, environ, root)):
        yield Finding("warning", "gpu", f"This host has an NVIDIA GPU, but {why.cause}.", why.fix)


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
