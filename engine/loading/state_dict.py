"""Opens a checkpoint's files as a state dict whose tensors are read only when they are indexed."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from tpuchat.catalog import tensors
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, summarize

_NESTED_UNDER = ("model", "state_dict", "model_state_dict", "module")  # Training loops save the optimizer beside it.


@dataclass(frozen=True)
class LazyTensor:
    """A tensor on disk. transformers takes it for a safetensors slice, so each rank reads only its own shard."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors names it, such as BF16.
    read: Callable[[Any], Tensor]  # Takes an index, and returns a tensor that shares no memory with the file.

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(index)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return self.dtype

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=str_to_torch_dtype.get(self.dtype, torch.uint8), device="meta")


StateDict = dict[str, LazyTensor]


def copy_of(part: Tensor) -> Tensor:
    """Copy part of a tensor, since a view would keep the whole tensor or its file in memory."""
    return part.clone(memory_format=torch.contiguous_format)


def read(source: Source) -> StateDict:
    """Return the tensors of the source's weight files. Only a safetensors file need not be downloaded yet."""
    return {key: tensor for name in source.weight_files() for key, tensor in read_file(source, name).items()}


def read_file(source: Source, name: str) -> StateDict:
    return _from_safetensors(source, name) if name.endswith(".safetensors") else _from_pickle(source, name)


def _from_safetensors(source: Source, name: str) -> StateDict:
    @cache
    def file() -> Any:
        return safe_open(source.folder / name, framework="pt", backend="pread")

    def lazy(tensor: tensors.Tensor) -> LazyTensor:
        return LazyTensor(tuple(tensor.shape), tensor.dtype, lambda index: file().get_slice(tensor.name)[index])

    return {tensor.name: lazy(tensor) for tensor in tensors.read_header(source, name)}


def _from_pickle(source: Source, name: str) -> StateDict:
    source.refuse_lfs_pointer(name)
    dtype_names = {dtype: dtype_name for dtype_name, dtype in str_to_torch_dtype.items()}

    @cache
    def file() -> dict[str, Tensor]:
        return unpickle(source, name, "cpu")

    def lazy(key: str, meta: Tensor) -> LazyTensor:
        return LazyTensor(tuple(meta.shape), dtype_names.get(meta.dtype, ""), lambda index: copy_of(file()[key][index]))

    return {key: lazy(key, meta) for key, meta in unpickle(source, name, "meta").items()}


def is_plain_zip(path: Path) -> bool:
    """Whether a file is an uncompressed zip, as torch.save writes. Mapping a compressed one gives wrong values."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def unpickle(source: Source, name: str, device: str) -> dict[str, Tensor]:
    """Return the state dict in a file of torch.save. Raise BadInput if there is none, or if it could run code."""
    path, where = source.folder / name, f"{name} of {source.name}"
    save_again = "Load it where you trained it, and save the model with save_pretrained."
    try:
        saved = torch.load(path, map_location=device, weights_only=True, mmap=is_plain_zip(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError):  # torch's own message advises turning weights_only off.
            if "GLOBAL" in str(error):
                raise BadInput(
                    f"{where} holds Python objects, and reading those could run code.", save_again
                ) from error
            raise BadInput(f"{where} is not a file of PyTorch weights.", source.repair_hint(name)) from error
        raise BadInput(f"{where} cannot be read: {summarize(error, 160)}", source.repair_hint(name)) from error
    while isinstance(saved, dict) and (keys := [key for key in _NESTED_UNDER if isinstance(saved.get(key), dict)]):
        saved = saved[keys[0]]
    found = {key: one for key, one in saved.items() if isinstance(one, Tensor)} if isinstance(saved, dict) else {}
    if not found:
        raise BadInput(f"{where} holds no state dict.", save_again)
    if any(hasattr(one, "to_local") for one in found.values()):
        raise BadInput(f"{where} holds one rank's shards, and not whole weights.", save_again)
    return found
