"""Lists the tensors of a GGUF file, whose blocks are expanded to float32 as they are read."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUFReader, dequantize
from torch import Tensor

from tpuchat.engine.inspect.stored_tensors import StoredTensor
from tpuchat.errors import BadInput


def list_tensors(path: Path) -> list[StoredTensor]:
    return [
        StoredTensor(
            name=tensor.name,
            shape=tuple(tensor.shape.tolist()[::-1]),
            dtype=torch.float32,
            read_range=partial(_read, path, tensor.data_offset, tensor.tensor_type),
        )
        for tensor in GGUFReader(path).tensors
    ]


def _read(path: Path, offset: int, kind: Any, start: int, stop: int) -> Tensor:
    block_length, block_bytes = GGML_QUANT_SIZES[kind]
    first, end = start // block_length, math.ceil(stop / block_length)
    packed = np.fromfile(path, np.uint8, count=(end - first) * block_bytes, offset=offset + first * block_bytes)
    try:
        values = torch.from_numpy(dequantize(packed, kind))
    except NotImplementedError as error:
        cause = f"The gguf package cannot expand {kind.name}, so the values of {path.name} cannot be read."
        raise BadInput(cause, "Check the model that it was made from.") from error
    return values[start - first * block_length :][: stop - start]
