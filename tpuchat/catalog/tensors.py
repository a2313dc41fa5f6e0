"""Reads the names, shapes and dtypes of a checkpoint's tensors from its headers, locally or remotely."""

import math

import msgspec

from tpuchat.catalog import gguf
from tpuchat.catalog.source import Source
from tpuchat.catalog.threads import map_in_threads
from tpuchat.errors import BadInput, summarize

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_BITS = {"BOOL": 8, "F4": 4, "F6": 6, "F8": 8, "I8": 8, "U8": 8, "C64": 64}
_BITS |= {f"{kind}{bits}": bits for kind in ("F", "BF", "I", "U") for bits in (16, 32, 64)}


class Tensor(msgspec.Struct, frozen=True, gc=False):
    name: str
    shape: list[int]
    dtype: str
    bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_all(source: Source) -> list[Tensor]:
    if source.gguf:
        return _read_gguf(source, source.gguf)
    headers = map_in_threads(lambda name: read_header(source, name), source.weight_files())
    return [tensor for header in headers for tensor in header]


def _read_gguf(source: Source, name: str) -> list[Tensor]:
    source.refuse_lfs_pointer(name)
    path = gguf.folder_with_head(source) / name
    try:
        table = gguf.table_of_tensors(path)
    except (ValueError, IndexError, OverflowError, OSError) as error:
        cause = f"{source.name} is not a whole GGUF file: {summarize(error, 160)}"
        raise BadInput(cause, source.repair_hint(name)) from error
    return [Tensor(*row) for row in table]


def read_header(source: Source, name: str) -> list[Tensor]:
    """Return the tensors of one safetensors file. Raise BadInput if its header does not match the file's size."""

    def damaged(how: str) -> BadInput:
        return BadInput(f"{name} of {source.name} {how}.", source.repair_hint(name))

    if not source.has(name):
        raise damaged("is missing")
    size = source.size(name)
    source.refuse_lfs_pointer(name)
    length = _header_length(source, name)
    if length > _MAX_HEADER_BYTES:
        raise damaged(f"is not a safetensors file: it claims a header of {length:,} bytes")
    if 8 + length > size:
        raise damaged(f"is cut short inside its header, at {size:,} bytes")
    try:
        table = msgspec.json.decode(_read(source, name, 8, length), type=dict[str, msgspec.Raw])
        table.pop("__metadata__", None)
        decoder = msgspec.json.Decoder(_Entry)
        entries = {key: decoder.decode(raw) for key, raw in table.items()}
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(f"has a damaged header: {error}") from error

    tensors, end = [], 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        tensor = Tensor(key, entry.shape, entry.dtype, last - first)
        bits = _BITS.get(entry.dtype.partition("_")[0], 0)
        size_matches = bits and min(entry.shape, default=0) >= 0 and tensor.elements * bits == 8 * tensor.bytes
        if first != end or not size_matches:  # Each tensor must begin where the previous one ends.
            raise damaged(f"has a false header: {key} cannot be {entry.dtype} {entry.shape} at bytes {first} to {last}")
        tensors.append(tensor)
        end = last
    if (declared := 8 + length + end) != size:
        raise damaged(f"is {'cut short' if size < declared else 'too long'}: it has {size:,} of {declared:,} bytes")
    return tensors


def read_start(source: Source, tensor_name: str, elements: int) -> tuple[Tensor, bytes] | None:
    """Return a tensor of a safetensors checkpoint with the bytes of its first elements, or None if there is none."""
    for name in source.weight_files():
        offset = 0
        for tensor in read_header(source, name):
            if tensor.name == tensor_name and tensor.elements:
                length = tensor.bytes * min(elements, tensor.elements) // tensor.elements
                return tensor, _read(source, name, 8 + _header_length(source, name) + offset, length)
            offset += tensor.bytes
    return None


def _header_length(source: Source, name: str) -> int:
    return int.from_bytes(_read(source, name, 0, 8), "little")


def _read(source: Source, name: str, start: int, length: int) -> bytes:
    path = source.folder / name
    if path.is_file():
        try:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(length)
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from error
    assert source.remote
    return source.remote.read_range(source.path_in_repo(name), start, length)
