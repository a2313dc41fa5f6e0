"""Checks the host: the chips' device nodes and the processes that hold them, the allocator, disk and compiler."""

import grp
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from tpuchat import chips, paths, reservation, tcmalloc, text, toolchain
from tpuchat.doctor.findings import Finding

LOCK_FILE = "/tmp/libtpu_lockfile"
_HUGEPAGES_FILE = "/sys/kernel/mm/transparent_hugepage/enabled"
_IMAGES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_LITTLE_DISK = 10 * chips.GIB
_NO_DISK = chips.GIB // 5


def device_nodes(present: list[chips.Chip], root: Path) -> Iterator[Finding]:
    """Check that every chip has a device node that this user can read and write."""
    if not all(chip.node for chip in present):
        yield _without_nodes(present, root)
    nodes = [chip.node for chip in present if chip.node]
    if forbidden := [node for node in nodes if not os.access(_under(root, node), os.R_OK | os.W_OK)]:
        fix = f"sudo chmod a+rw {' '.join(forbidden)}"
        with suppress(KeyError):
            stat = _under(root, forbidden[0]).stat()
            group_has_access = stat.st_mode & 0o060 == 0o060
            if stat.st_gid and group_has_access:
                fix = f'sudo usermod -aG {shlex.quote(grp.getgrgid(stat.st_gid).gr_name)} "$USER"  # then log in again'
        yield Finding("error", "permissions", f"You may not read and write {', '.join(forbidden)}.", fix)
    elif nodes:
        yield Finding("ok", "permissions", f"You may use {', '.join(nodes)}.")


def _without_nodes(present: list[chips.Chip], root: Path) -> Finding:
    if any(root.glob("dev/accel[0-9]*")):  # As on v4.
        message = "The chips are at /dev/accel0 and so on, and torch_tpu finds only chips that are in /dev/vfio."
        fix = "tpuchat --device cpu  # or use a VM with v5e or newer chips"
        return Finding("error", "permissions", message, fix)
    unbound = sum(chip.node is None for chip in present)
    message = f"{unbound} of {len(present)} chips have no node in /dev/vfio, so no driver has taken them."
    if unbound == len(present) and (image := _IMAGES.get(present[0].generation.name)):
        message += f" If the VM was not created with --version {image}, create it again with that."
    return Finding("error", "permissions", message, "sudo modprobe vfio-pci")


def claims(present: list[chips.Chip], root: Path) -> Iterator[Finding]:
    """Check for processes that hold a chip, and for a stale libtpu lock file."""
    nodes = chips.nodes_of(present)
    holders = reservation.chips_by_holder(nodes, root)
    none_is_free = sum(map(len, holders.values())) == len(nodes)
    for holder, held in holders.items():
        message = f"In use: {chips.named(held)} by {holder}."
        if holder.command == chips.TPUCHAT_ENGINE:
            yield Finding("warning", "busy", message, _how_to_stop(holder))
        else:
            fix = f"kill {holder.pid}  # if it is yours to end"
            yield Finding("error" if none_is_free else "warning", "busy", message, fix)
    unseen = "" if os.geteuid() == 0 else " Only root sees other users' processes."
    if present and not holders:
        yield Finding("ok", "busy", f"No process was found holding a chip.{unseen}")
    if _under(root, LOCK_FILE).exists() and not holders and not chips.holders({LOCK_FILE}, root):
        message = f"{LOCK_FILE} looks stale: no process was found that has it open.{unseen}"
        yield Finding("warning", "lock", message, f"sudo fuser {LOCK_FILE} || sudo rm {LOCK_FILE}")


def _how_to_stop(engine: chips.Holder) -> str:
    try:
        home = psutil.Process(engine.pid).environ().get("TPUCHAT_HOME", "")
    except psutil.Error:
        return f"ps -o user= -p {engine.pid}  # and ask that user to run: tpuchat engine stop"
    in_its_home = "" if home == os.environ.get("TPUCHAT_HOME", "") else f"TPUCHAT_HOME={shlex.quote(home)} "
    return f"{in_its_home}tpuchat engine stop  # only if you need the chip for other work"


def allocator(environ: Mapping[str, str], root: Path) -> Finding:
    if "tcmalloc" in environ.get("LD_PRELOAD", ""):
        return Finding("ok", "tcmalloc", "It is preloaded.")
    if library := tcmalloc.installed(root):
        return Finding("ok", "tcmalloc", f"It is installed, as {library}.")
    fix = "sudo apt install -y libtcmalloc-minimal4"
    return Finding("warning", "tcmalloc", "It is not installed, and torch_tpu is slower without it.", fix)


def hugepages(root: Path) -> Iterator[Finding]:
    try:
        is_on = "[always]" in _under(root, _HUGEPAGES_FILE).read_text()
    except OSError:  # A sandbox may hide the setting.
        return
    if is_on:
        yield Finding("ok", "hugepages", "Transparent hugepages are on.")
    else:
        message = "Transparent hugepages are not always on, so libtpu may be slow to start and to exit."
        yield Finding("warning", "hugepages", message, f"echo always | sudo tee {_HUGEPAGES_FILE}")


def free_disk() -> Iterator[Finding]:
    from huggingface_hub import constants

    for what, folder, variable in (
        ("models", Path(constants.HF_HUB_CACHE), "HF_HOME"),
        ("compiles", paths.compile_cache_folder(), "TPUCHAT_HOME"),
    ):
        existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
        free = shutil.disk_usage(existing).free
        message, fix = f"{text.size(free)} is free for {what}, in {folder}.", f"export {variable}=/a/larger/disk/{what}"
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            yield Finding("warning", "disk", f"The folder for {what}, {folder}, cannot be written.", fix)
        elif free < _LITTLE_DISK:
            yield Finding("error" if free < _NO_DISK else "warning", "disk", f"Only {message}", fix)
        else:
            yield Finding("ok", "disk", message)


def compiler(environ: Mapping[str, str]) -> Finding:
    name = environ.get("CXX", "g++")
    if not (path := shutil.which(name, path=environ.get("PATH"))):
        message = f"There is no C++ compiler ({name}), so on a CPU models run eagerly."
        return Finding("warning", "compiler", message, "unset CXX" if "CXX" in environ else "sudo apt install -y g++")
    if not toolchain.has_python_headers():
        message = "Python.h is missing, so on a CPU or GPU models run eagerly."
        return Finding("warning", "compiler", message, toolchain.INSTALL_HEADERS)
    return Finding("ok", "compiler", f"The C++ compiler is {path}.")


def _under(root: Path, path: str) -> Path:
    return root / path.lstrip("/")
