"""Checks the host: the chips' device nodes and the processes that hold them, the allocator, disk and compiler."""

import grp
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tpuchat import chips, paths, text
from tpuchat.doctor.findings import Finding

LOCK_FILE = "/tmp/libtpu_lockfile"
_LITTLE_DISK = 10 * chips.GIB
_NO_DISK = chips.GIB // 5


def device_nodes(present: list[chips.Chip], root: Path) -> Iterator[Finding]:
    """Check that every chip has a device node that this user can read and write."""
    if unbound := sum(chip.node is None for chip in present):
        message = f"{unbound} of {len(present)} chips have no node in /dev/vfio, so no driver has taken them."
        yield Finding("error", "permissions", message, "sudo modprobe vfio-pci")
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


def claims(present: list[chips.Chip], root: Path) -> Iterator[Finding]:
    """Check for processes that hold a chip, and for a stale libtpu lock file."""
    holders = chips.holders({chip.node for chip in present if chip.node}, root)
    for holder in holders:
        if "tpuchat.engine" in holder.command:
            message = f"tpuchat's own engine holds a chip: pid {holder.pid}."
            yield Finding("warning", "busy", message, "tpuchat engine stop  # only if you need the chip for other work")
        else:
            yield Finding(
                "error", "busy", f"A chip is held by {holder}.", f"kill {holder.pid}  # if it is yours to end"
            )
    unseen = "" if os.geteuid() == 0 else " Only root sees other users' processes."
    if present and not holders:
        yield Finding("ok", "busy", f"No process was found holding a chip.{unseen}")
    if _under(root, LOCK_FILE).exists() and not holders and not chips.holders({LOCK_FILE}, root):
        message = f"{LOCK_FILE} looks stale: no process was found that has it open.{unseen}"
        yield Finding("warning", "lock", message, f"sudo fuser {LOCK_FILE} || sudo rm {LOCK_FILE}")


def tcmalloc(environ: Mapping[str, str], root: Path) -> Finding:
    if "tcmalloc" in environ.get("LD_PRELOAD", ""):
        return Finding("ok", "tcmalloc", "It is preloaded.")
    installed = sorted(root.glob("usr/lib/*/libtcmalloc*.so.4"))
    library = f"/{installed[0].relative_to(root)}" if installed else "libtcmalloc_minimal.so.4"
    fix = f"{'' if installed else 'sudo apt install -y libtcmalloc-minimal4 && '}export LD_PRELOAD={library}"
    return Finding("warning", "tcmalloc", "It is not preloaded, and torch_tpu is slower without it.", fix)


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
    if path := shutil.which(name, path=environ.get("PATH")):
        return Finding("ok", "compiler", f"The C++ compiler is {path}.")
    fix = "unset CXX" if "CXX" in environ else "sudo apt install -y g++"
    return Finding("warning", "compiler", f"There is no C++ compiler ({name}), so on a CPU models run eagerly.", fix)


def _under(root: Path, path: str) -> Path:
    return root / path.lstrip("/")
