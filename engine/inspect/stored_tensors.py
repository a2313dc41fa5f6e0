"""Lists the tensors in a checkpoint's files, and reads their values a chunk at a time.

The files are read and never mapped, since every page of a mapping that has been touched counts as resident memory.
"""

import math
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from tpuchat.catalog import tensors, weight_files
from tpuchat.catalog.source import Source
from tpuchat.engine.loading import state_dict
from tpuchat.errors import BadInput

CHUNK = 2**17  # Elements. A float64 copy of this many takes 1 MB, and stays in the CPU's cache.
_DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu, "C64": torch.complex64}
_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that precede the data.

ReadRange = Callable[[int, int], Tensor]  # Returns the elements from `start` to `stop` of the flattened tensor.


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read_range: ReadRange

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])

    def read(self) -> Tensor:
        """Return the whole tensor. A float32 copy of a bfloat16 one is twice as large, so convert chunks instead."""
        return self.read_range(0, self.elements).view(self.shape)

    def chunks(self) -> Iterator[Tensor]:
        """Yield the flattened tensor in its stored dtype, at most CHUNK elements at a time."""
        for start in range(0, self.elements, CHUNK):
            yield self.read_range(start, min(start + CHUNK, self.elements))


def row_ranges(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Split the first axis into ranges of about CHUNK elements. A scalar counts as one row."""
    rows, step = shape[0] if shape else 1, max(1, CHUNK // max(1, math.prod(shape[1:])))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def list_tensors(source: Source) -> dict[str, StoredTensor]:
    """Return the tensors of a model or an adapter by their stored names.

    Safetensors can be listed from their headers alone. To read any values, the files must be on this host.
    """
    names = source.weight_files()
    if source.gguf:
        raise BadInput(f"{source.name} is a GGUF file, whose tensors are packed.", "Use the model it was made from.")
    if weight_files.are_by_rank(names):
        cause = f"Each file of {source.name} holds one rank's parts of the tensors."
        raise BadInput(cause, "Load it with from_pretrained, and save it whole with save_pretrained.")
    return {tensor.name: tensor for name in names for tensor in list_file(source, name)}


def list_file(source: Source, name: str) -> list[StoredTensor]:
    """Return the tensors of one weight file. Raise BadInput if it is damaged."""
    return list(_in_safetensors(source, name) if name.endswith(".safetensors") else _in_pickle(source, name))


def _in_safetensors(source: Source, name: str) -> Iterator[StoredTensor]:
    header = tensors.read_header(source, name)
    offset = source.size(name) - sum(tensor.bytes for tensor in header)  # They lie in this order, up to the file's end.
    for tensor in header:
        # torch has no dtype for values of 4 or 6 bits, so those are given as their bytes.
        shape = tuple(tensor.shape) if tensor.dtype in _DTYPES else (tensor.bytes,)
        dtype = _DTYPES.get(tensor.dtype, torch.uint8)
        yield StoredTensor(tensor.name, shape, dtype, partial(_read, source.folder / name, offset, dtype))
        offset += tensor.bytes


def _in_pickle(source: Source, name: str) -> Iterator[StoredTensor]:
    source.refuse_lfs_pointer(name)
    path = source.folder / name
    on_meta = state_dict.unpickle(source, name, "meta")
    has_offsets = _can_be_read_in_place(path, on_meta.values())
    whole_file = cache(partial(state_dict.unpickle, source, name, "cpu"))  # For the format of before torch 1.6.

    def read_from_whole_file(key: str, start: int, stop: int) -> Tensor:
        return whole_file()[key].detach().flatten()[start:stop].clone()

    for key, meta in on_meta.items():
        read_range: ReadRange = partial(read_from_whole_file, key)
        if has_offsets:
            offset = _storage_start(meta) + int(meta.storage_offset()) * meta.dtype.itemsize
            read_storage = partial(_read, path, offset, meta.dtype)
            read_range = read_storage if meta.is_contiguous() else partial(_read_strided, read_storage, meta)
        yield StoredTensor(key, tuple(meta.shape), meta.dtype, read_range)


def _can_be_read_in_place(path: Path, on_meta: Iterable[Tensor]) -> bool:
    """Whether a pickle's tensors lie as plain bytes where torch expects them. Zipping the file again moves them."""
    if not state_dict.is_plain_zip(path):
        return False
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        starts = set()
        for member in archive.infolist():
            if member.filename.endswith("/byteorder") and archive.read(member) != sys.byteorder.encode():
                return False
            file.seek(member.header_offset)
            name_length, extra_length = _ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size))
            starts.add(file.tell() + name_length + extra_length)
    return starts.issuperset(map(_storage_start, on_meta))


def _storage_start(meta: Tensor) -> int:
    """Return where in the file a tensor's storage begins, which torch.load notes privately on the meta device."""
    return getattr(meta.untyped_storage(), "_checkpoint_offset", -1)


def _read_strided(read_storage: ReadRange, meta: Tensor, start: int, stop: int) -> Tensor:
    """Read part of a tensor that was saved as a view, such as a transposed one."""
    row_length = math.prod(meta.shape[1:])
    first_row, last_row = start // row_length, (stop - 1) // row_length
    shape = (last_row + 1 - first_row, *meta.shape[1:])
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, meta.stride(), strict=True))
    first = first_row * meta.stride(0)
    rows = read_storage(first, first + span).as_strided(shape, meta.stride())
    return rows.flatten()[start - first_row * row_length :][: stop - start]


def _read(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    values = torch.empty(stop - start, dtype=dtype)
    try:
        with path.open("rb") as file:
            file.seek(offset + start * dtype.itemsize)
            length = file.readinto(values.view(torch.uint8).numpy().data)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check that it is there and readable.") from error
    if length < values.nbytes:
        raise BadInput(f"{path} ends inside a tensor.", "If it is still being written, wait for that.")
    return values
