"""Reads an adapter's weights under the names that peft expects, however its trainer saved them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import save_file

from tpuchat import paths
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpuchat.engine.loading import peft_keys, state_dict, wrappers
from tpuchat.engine.loading.state_dict import StateDict

# For each weight that an adapter may save of the embedding or the output layer, the axis that runs over the tokens.
_TOKEN_AXES = {"weight": 0, "base_layer.weight": 0, "token_adapter.base_layer.weight": 0}
_OUTPUT_TOKEN_AXES = _TOKEN_AXES | {"lora_B.weight": 0}
_INPUT_TOKEN_AXES = _TOKEN_AXES | {"lora_embedding_A": 1}

_Tensor = TypeVar("_Tensor")


def stored(adapter: Source) -> StateDict:
    """Return the weights as they are named in the files. A pickle has no header to read, so it is downloaded first."""
    if not adapter.has_headers:
        fetch_weights(adapter)
    return state_dict.read(adapter)


def read(adapter: Source) -> StateDict:
    return renamed(adapter, stored(adapter))


def renamed(adapter: Source, as_stored: dict[str, _Tensor]) -> dict[str, _Tensor]:
    state = wrappers.unwrap(as_stored, adapter.name).state
    is_also_the_model = adapter.has("config.json") and adapter.weight_files()[0] not in ADAPTER_WEIGHTS
    return peft_keys.as_saved_by_peft(state, with_base=not is_also_the_model)


@contextmanager
def folder_for_peft(adapter: Source) -> Iterator[Path]:
    """Yield a folder that peft loads correctly. That is a mended copy if the adapter's own would not do."""
    state = read(adapter)
    if adapter.weight_files() == [ADAPTER_WEIGHTS[0]] and state.keys() == stored(adapter).keys():
        yield adapter.folder
        return
    with tempfile.TemporaryDirectory(dir=paths.scratch_folder()) as folder:
        shutil.copy(adapter.folder / ADAPTER_CONFIG, folder)
        save_file({key: tensor[...] for key, tensor in state.items()}, Path(folder, ADAPTER_WEIGHTS[0]))
        yield Path(folder)


def trained_vocabulary(adapter: Source, state: StateDict, base: Source, skeleton: Any) -> int | None:
    """Return the size that resize_token_embeddings gave the base before training, or None if it kept its own."""
    embedding, paths_by_module = skeleton.get_input_embeddings(), {one: path for path, one in skeleton.named_modules()}
    rows: int = embedding.weight.shape[0]
    for layer, axes in ((embedding, _INPUT_TOKEN_AXES), (skeleton.get_output_embeddings(), _OUTPUT_TOKEN_AXES)):
        for name, axis in axes.items():
            saved = state.get(f"{peft_keys.PREFIX}{paths_by_module.get(layer)}.{name}")
            if saved and len(saved.shape) == 2:
                return saved.shape[axis] if saved.shape[axis] != layer.weight.shape[0] else None
    # Some tokenizers, such as Gemma 3's, have more tokens than their own model has rows.
    tokens = _tokens_up_to_the_last_added(adapter)
    return tokens if tokens > rows and tokens > _tokens_up_to_the_last_added(base) else None


def _tokens_up_to_the_last_added(source: Source) -> int:
    ids = [token.get("id") for token in source.table("tokenizer.json").get("added_tokens", [])]
    return 1 + max((id for id in ids or source.table("added_tokens.json").values() if isinstance(id, int)), default=0)
