"""Reads the header of a GGUF file, which holds its config, tokenizer and tensor table, without its weights."""

import importlib.util
import tempfile
from functools import cache
from pathlib import Path

from tpuchat import paths
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, install_hint

_HEAD_BYTES = 32 * 1024**2  # This is twice the size of a header with the largest vocabularies.
_heads: dict[Path, tempfile.TemporaryDirectory[str]] = {}  # By the path at which the whole file will be.


def folder_with_head(source: Source) -> Path:
    """Return a folder in which the file's header can be read. For a remote file, download only the header."""
    assert source.gguf
    if importlib.util.find_spec("gguf") is None:
        raise BadInput("GGUF files need the gguf package.", install_hint("gguf"))
    if (path := source.folder / source.gguf).is_file():
        return source.folder
    if source.gguf not in source.remote_files:
        raise BadInput(f"{source.name} is no longer there.", "Download or copy it again.")
    if path not in _heads:
        _heads[path] = _sparse_copy(source, source.gguf)
    return Path(_heads[path].name)


def table_of_tensors(path: Path) -> list[tuple[str, list[int], str, int]]:
    """Return each tensor's name, shape, type and size in bytes."""
    return _read_table(path, path.stat().st_mtime_ns)


@cache
def _read_table(path: Path, _modified: int) -> list[tuple[str, list[int], str, int]]:
    from gguf import GGUFReader

    # The reader takes seconds because it parses the whole vocabulary, so the result is cached by mtime.
    tensors = GGUFReader(path).tensors
    if not tensors:
        raise ValueError("it holds no tensors")
    return [
        (tensor.name, tensor.shape.tolist()[::-1], tensor.tensor_type.name, int(tensor.n_bytes)) for tensor in tensors
    ]


def _sparse_copy(source: Source, name: str) -> tempfile.TemporaryDirectory[str]:
    """Write the file's header into a sparse file of the full length, and return the folder that holds it."""
    assert source.remote
    folder = tempfile.TemporaryDirectory(dir=paths.scratch_folder(), ignore_cleanup_errors=True)
    path, size = Path(folder.name, name), source.size(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(source.remote.read_range(source.path_in_repo(name), 0, min(size, _HEAD_BYTES)))
        file.truncate(size)
    return folder
