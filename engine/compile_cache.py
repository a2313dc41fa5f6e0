"""Keeps compiled programs on disk between runs. A cache folder that the user has set is never emptied."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from tpuchat import paths, text

# The environment variable for each cache, and the name of its subfolder.
VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "graphs", "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": "xla"}
_LEAST_FREE_BYTES = 200 * 1024**2
_Inventory = dict[str, tuple[int, int, int]]  # Each file's size, mtime and checksum.


def turn_on(scratch: Path) -> Iterator[str]:
    """Point torch's compile caches at our folders, and yield notices for the user. Run this before importing torch.

    A cache whose folder cannot be used goes under `scratch`, and lasts only for this run.
    """
    ours = paths.compile_cache_folder()
    # A truncated file makes Inductor fail at every start, or crash when it loads a library.
    if damaged := next(_damaged_files(), None):
        with suppress(OSError):
            clear()
        yield f"The compile cache was damaged ({damaged}), so it was emptied. This start compiles again."
    for variable, name in VARIABLES.items():
        folder = Path(os.environ.setdefault(variable, str(ours / name)))
        if reason := _why_unusable(folder):  # torch_tpu would abort the process on such a folder.
            os.environ[variable] = str(scratch / name)
            yield f"The compile cache {folder} {reason}, so this run's compiles will not be kept."


def record_contents() -> None:
    """Record each cached file's size and checksum after compiling, so that the next start can detect damage."""
    folder, known, inventory = paths.compile_cache_folder(), _inventory(), {}
    for path in folder.glob("*/**/*"):
        with suppress(OSError):
            name, stat = str(path.relative_to(folder)), path.stat()
            size_and_mtime = (stat.st_size, stat.st_mtime_ns)
            unchanged = known.get(name, ())[:2] == size_and_mtime
            inventory[name] = known[name] if unchanged else (*size_and_mtime, zlib.crc32(path.read_bytes()))
    with suppress(OSError):
        paths.write_atomically(_inventory_file(), msgspec.json.encode(inventory))


def bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # A running engine renames files as it compiles.
            total += path.stat().st_size if path.is_file() else 0
    return total


def clear() -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(paths.compile_cache_folder())


def _inventory_file() -> Path:
    return paths.compile_cache_folder() / "inventory.json"


def _inventory() -> _Inventory:
    try:
        return msgspec.json.decode(_inventory_file().read_bytes(), type=_Inventory)
    except OSError:
        return {}
    except msgspec.DecodeError:
        return {_inventory_file().name: (-1, 0, 0)}  # No file has size -1, so the inventory itself counts as damaged.


def _damaged_files() -> Iterator[str]:
    for name, (size, modified, checksum) in _inventory().items():
        path = paths.compile_cache_folder() / name
        with suppress(OSError):  # A missing file is only a cache miss.
            stat = path.stat()
            if stat.st_size != size or (stat.st_mtime_ns != modified and zlib.crc32(path.read_bytes()) != checksum):
                yield name


def _why_unusable(folder: Path) -> str:
    """Return why `folder` cannot hold a cache, or "" if it can."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return f"is on a disk with only {text.size(free)} free" if free < _LEAST_FREE_BYTES else ""
