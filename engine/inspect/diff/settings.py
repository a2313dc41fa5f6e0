"""Finds what changed in the config, the generation config and an adapter's config."""

import json
from collections.abc import Iterator
from typing import Any

from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.engine.inspect.diff.side import Side
from tpuchat.protocol.diff import Changes, ValueChange

# These record how a file came to be saved, and say nothing about the model.
_BOOKKEEPING = ("transformers_version", "peft_version", "_name_or_path", "_commit_hash", "_from_model_config")


def between(before: dict[str, Any], after: dict[str, Any]) -> Changes:
    """Return the values that differ, by dotted key. A key that is missing is the same as one that is null."""
    old, new = dict(_flattened(before)), dict(_flattened(after))
    keys = sorted(old.keys() | new.keys())
    return {key: ValueChange(old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def config_changes(before: Side, after: Side) -> Changes:
    """Compare the configs as transformers reads them, so that a default or a key's older name is no change."""
    sides = (before, after)
    if before.config and after.config:
        return between(*(json.loads(side.config.to_json_string(use_diff=False)) for side in sides))
    return between(*(side.model.table("config.json") for side in sides))


def generation_changes(before: Side, after: Side) -> Changes:
    return between(*(side.model.table("generation_config.json") for side in (before, after)))


def adapter_changes(before: Side, after: Side) -> Changes:
    """Compare two adapters' configs. peft writes its lists of modules in no fixed order."""
    if not (before.adapter and after.adapter):
        return {}
    tables = (before.adapter.table(ADAPTER_CONFIG), after.adapter.table(ADAPTER_CONFIG))
    for table in tables:
        table |= {key: sorted(value) for key, value in table.items() if "modules" in key and isinstance(value, list)}
    return between(*tables)


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _BOOKKEEPING:
            yield f"{prefix}{key}", value
