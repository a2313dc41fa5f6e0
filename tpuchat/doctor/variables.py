"""Checks environment variables: those left over from older TPU runtimes, and those that describe a pod slice."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from tpuchat import chips, libtpu_env
from tpuchat.doctor.envfile import Setting
from tpuchat.doctor.findings import Finding
from tpuchat.errors import BadInput
from tpuchat.text import one_line, plural

_OLD_RUNTIMES = {
    "XRT_": "the XRT runtime",
    "PJRT_": "torch_xla",
    "XLA_PYTHON_": "JAX",
    "XLA_": "torch_xla",
    "PT_XLA_": "torch_xla",
    "TPU_NUM_DEVICES": "torch_xla",
}
_HONOURED = {
    "XLA_FLAGS": "it reaches the XLA compiler",
    "LIBTPU_INIT_ARGS": "it reaches libtpu",
    "PJRT_NPROC": "torch_tpu reads it",
    "TPU_VISIBLE_DEVICES": "it chooses the chips",
    "TPU_VISIBLE_CHIPS": "it chooses the chips, unless TPU_VISIBLE_DEVICES is set",
    "TPU_LIBRARY_PATH": "it chooses the libtpu to load",
}
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def of_environment(environ: Mapping[str, str]) -> list[Setting]:
    return [Setting(name, value) for name, value in sorted(environ.items())]


def check(settings: list[Setting], on_tpu: bool) -> Iterator[Finding]:
    """Yield a finding for each variable that concerns a TPU, saying what the engine makes of it."""
    for setting in settings:
        verdict, why = _classify(setting, on_tpu)
        if not verdict:
            continue
        name, value, where = setting
        what = f"`unset {name}`" if value is None else f"{name}={one_line(value, 60)}"
        location = f" ({where})" if where else ""
        message = f"{what}{location} is {verdict}: {why}."
        file, _, line = where.rpartition(", line ")
        fix = f"${{EDITOR:-vi}} +{line} {shlex.quote(file)}  # and delete it" if where else f"unset {name}"
        if verdict in ("honoured", "replaced"):
            yield Finding("ok", name, message)
        else:
            yield Finding("error" if verdict == "harmful" else "warning", name, message, fix)


def check_file(settings: list[Setting], path: Path) -> list[Finding]:
    """Check a file's variables as if this were a TPU host, since that is where the file will be used."""
    found = list(check(settings, on_tpu=True))
    read = f"Read {plural(len(settings), 'setting')} from {path}, of which {len(found)} concern a TPU."
    return [*found, Finding("ok", "env-file", read)]


def _classify(setting: Setting, on_tpu: bool) -> tuple[str, str]:
    """Return "harmful", "ignored", "replaced" or "honoured" and why, or two empty strings for an unrelated one."""
    name, value, _ = setting
    if name == "LD_PRELOAD" and not value:
        return (
            ("ignored", "tpuchat preloads tcmalloc by itself, though other programs lose it")
            if setting.where
            else ("", "")
        )
    if value is None:
        return "", ""
    if name == "TPU_LIBRARY_PATH" and libtpu_env.is_another_pythons_libtpu(value):
        return "replaced", "it names another Python's libtpu, and the engine loads its own"
    needs_expansion = "$" in value or "`" in value  # Only a shell could tell which file it names.
    if name == "TPU_LIBRARY_PATH" and not needs_expansion and not os.path.isfile(os.path.expanduser(value)):
        return "harmful", "there is no such file, which aborts `import torch`"
    if name == "TORCH_DEVICE_BACKEND_AUTOLOAD" and value == "0" and on_tpu:
        return "harmful", "it keeps torch from loading torch_tpu"
    if name == "MASTER_ADDR" and value in _LOOPBACK and on_tpu:
        return "harmful", "torch_tpu keeps it on a slice, where the other hosts cannot reach that address"
    if name == "LD_LIBRARY_PATH" and _holds_libtpu(value):
        return "ignored", "it does not choose libtpu, which comes from its Python package"
    if name in (*libtpu_env.BOUNDS, *libtpu_env.OTHER_JOB_VARIABLES):
        return "replaced", "tpuchat or torch_tpu sets it to suit the chips that the engine takes"
    if name in _HONOURED:
        return "honoured", _HONOURED[name]
    owner = next((owner for prefix, owner in _OLD_RUNTIMES.items() if name.startswith(prefix)), "")
    return ("ignored", f"it belongs to {owner}, and torch_tpu does not read it") if owner else ("", "")


def _holds_libtpu(search_path: str) -> bool:
    folders = [folder for folder in search_path.split(":") if folder]
    return any("libtpu" in folder or os.path.exists(os.path.join(folder, "libtpu.so")) for folder in folders)


def visible_chips(environ: Mapping[str, str], present: list[chips.Chip]) -> tuple[int, list[Finding]]:
    """Return how many chips TPU_VISIBLE_DEVICES leaves, and a finding if it names chips that this host lacks."""
    try:
        return len(chips.visible_nodes(present, environ)), []
    except BadInput as error:
        return 0, [Finding("error", "chips", error.problem.cause, f"unset {' '.join(chips.VISIBILITY_VARIABLES)}")]


def slice_set_up(environ: Mapping[str, str], present: list[chips.Chip]) -> Iterator[Finding]:
    """Check the variables that tell this host its index in a pod slice, and the slice's topology."""
    hosts = chips.slice_hosts(environ)
    index = environ.get("TPU_WORKER_ID", "")
    if len(hosts) < 2:
        if index not in ("", "0"):
            message = f"TPU_WORKER_ID is {index}, but no hosts are listed, so only this host's chips will be used."
            yield Finding("warning", "slice", message, "export TPU_WORKER_HOSTNAMES=HOST0,HOST1  # or give --hosts")
        return
    problems = []
    if index and not (index.isdecimal() and int(index) < len(hosts)):
        message = f"TPU_WORKER_ID is {index}, and the slice has hosts 0 to {len(hosts) - 1}."
        problems.append(Finding("error", "slice", message, "unset TPU_WORKER_ID  # a worker finds its own index"))
    ranks = len(hosts) * len(present)
    if present and ranks not in present[0].generation.slice_topologies and "TORCH_TPU_TOPOLOGY" not in environ:
        message = f"The slice has {ranks} devices, and tpuchat knows no default topology for that size."
        problems.append(
            Finding("error", "slice", message, "export TORCH_TPU_TOPOLOGY=4,4,1  # your slice's, on every host")
        )
    yield from problems or [
        Finding("ok", "slice", f"The slice has {len(hosts)} hosts. All but the first run `tpuchat worker`.")
    ]
