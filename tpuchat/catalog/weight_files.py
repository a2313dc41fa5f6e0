"""Chooses the files that hold a model's weights, in a folder that may also hold those of earlier saves."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from tpuchat.errors import BadInput

if TYPE_CHECKING:
    from tpuchat.catalog.source import Source

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")  # In the order that transformers prefers.
_FSDP_CHECKPOINT = "pytorch_model_fsdp.bin"  # accelerate's full state dict, which transformers does not look for.
_RANK_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")


def chosen(source: "Source") -> list[str]:
    """Return the weight files to load, or an empty list if there are none."""
    if source.gguf:
        return [source.gguf]
    if source.is_adapter and (name := next(filter(source.has, ADAPTER_WEIGHTS), None)):
        return [name]
    return of_model(source)


def of_model(source: "Source") -> list[str]:
    """Return the files of the full model, whether or not an adapter lies beside it."""
    found = found_by_transformers(source)
    if not found:
        return [_FSDP_CHECKPOINT] if source.has(_FSDP_CHECKPOINT) else []
    # Saving one file deletes earlier shards, but saving shards keeps an earlier file. So the shards are the later save,
    # though transformers would take the file. An upload deletes nothing, so this does not hold on the Hub.
    if found[0] in _CHECKPOINTS and source.commit is None:
        shards = _listed_in(source, f"{found[0]}.index.json")
        if shards and all(map(source.has, shards)):
            return shards
    return found


def found_by_transformers(source: "Source") -> list[str]:
    """Return the files that from_pretrained takes from this folder when it is left to choose."""
    if by_rank := sorted(filter(_RANK_SHARD.fullmatch, source.files())):
        return by_rank
    if isinstance(named := source.table("config.json").get("transformers_weights"), str):
        return _listed_in(source, named) if named.endswith(".index.json") else _inside(source, [named], "config.json")
    for single in _CHECKPOINTS:
        if names := [single] if source.has(single) else _listed_in(source, f"{single}.index.json"):
            return names
    return []


def are_by_rank(names: list[str]) -> bool:
    """Whether each file holds one rank's parts of the tensors, as with transformers' `distributed_checkpoint`."""
    return any(map(_RANK_SHARD.fullmatch, names))


def left_over(source: "Source") -> list[str]:
    """Return the weight files that are not loaded. On the Hub, a copy in another format is usual and does not count."""
    used = chosen(source)
    if source.gguf or not used:
        return []
    pattern = r".*\.safetensors|(pytorch|adapter)_model.*\.bin"
    if source.commit:
        pattern = rf"(pytorch_)?model(-\d+-of-\d+)?{re.escape(Path(used[0]).suffix)}|adapter_model\..*"
    return sorted(name for name in source.files() if re.fullmatch(pattern, name) and name not in used)


def require_latest(source: "Source") -> None:
    """Raise BadInput if a local folder has two saves of the model, and their dates speak against the chosen one."""
    if source.commit or source.gguf or source.is_adapter:
        return
    used = source.weight_files()
    for single in set(_CHECKPOINTS) & set(left_over(source)):
        index = f"{single}.index.json"
        is_rival = are_by_rank(used) or _listed_in(source, index) == used
        if is_rival and is_newer(source, single, than=[*used, index]):
            cause = f"{source.name} holds two saves, {single} and shards such as {used[0]}, and either may be the last."
            raise BadInput(cause, "Move the one that you do not want out of the folder.")


def is_newer(source: "Source", name: str, than: list[str]) -> bool:
    """Whether a local file was modified after all of the others."""
    times = [(source.folder / other).stat().st_mtime for other in than if source.has(other)]
    return (source.folder / name).stat().st_mtime > max(times, default=0)


def _listed_in(source: "Source", index: str) -> list[str]:
    if not source.has(index):
        return []
    weight_map = source.table(index).get("weight_map")
    return _inside(source, sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else [], index)


def _inside(source: "Source", names: list[str], listed_in: str) -> list[str]:
    if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        cause = f"{listed_in} of {source.name} does not list files of its own folder."
        raise BadInput(cause, source.repair_hint(listed_in))
    return names
