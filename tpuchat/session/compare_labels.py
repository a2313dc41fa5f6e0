"""The headings of a comparison, which name every difference between its two sides."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from tpuchat.config import fields
from tpuchat.config.settings import Settings, Values
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Reply
from tpuchat.session.model_names import ModelNames

_COMMIT = re.compile(r"^([0-9a-f]{7})[0-9a-f]{33}$")
_GOES_WITH = {  # A difference that needs no mention if one of these settings differs too.
    "revision": ("model",),
    "tokenizer": ("model",),
    "adapter_revision": ("adapter",),
    "chip": ("device",),
    "tp_plan": ("model", "tp", "tp_rules"),
}


def labels(given: Values, settings: Sequence[Settings], replies: Sequence[Reply], names: ModelNames) -> list[str]:
    """Return the heading of each side, such as `Qwen3-8B + lora · dtype=float32`.

    It names the settings that were given, and then whatever else turned out to differ. For example, a CPU keeps a
    model in bfloat16 only when it has no adapter, and another model brings its own default temperature.
    """
    asked = [fields.find(name).name for name in given]
    actual = [_actual_values(reply) for reply in replies]
    differing = [name for name in actual[0] if actual[0][name] != actual[1].get(name)]
    unasked = [name for name in differing if not set(_GOES_WITH.get(name, ())) & {*asked, *differing}]
    shown = dict.fromkeys(asked + unasked)
    parts = []
    if shown.keys() & {"model", "adapter"}:
        setups = [reply.setup for reply in replies if reply.setup]
        for setup in setups:
            names.with_adapter(setup)  # Both must be known before either is shortened.
        parts.append([names.with_adapter(setup) for setup in setups])
    for name in shown:
        # What was loaded is in the reply. The settings may only say `auto`.
        is_from_settings = name in asked and (name in Sampling.__struct_fields__ or name not in actual[0])
        values = [one.values for one in settings] if is_from_settings else actual
        if name not in ("model", "adapter"):
            parts.append([f"{name}={value}" for value in _briefly(*(one.get(name) for one in values))])
    return [" · ".join(side) for side in zip(*parts, strict=True)]


def _actual_values(reply: Reply) -> Values:
    """Return how a reply was made, by the names of the settings."""
    values = asdict(reply.sampling)
    if reply.setup:
        values |= asdict(reply.setup)
        values["tp"] = values.pop("tp_size")
        values["quantize"] = values["quantize"] or "off"
        del values["versions"]  # Both sides ran on one installation.
    return values


def _briefly(first: Any, second: Any) -> list[str]:
    """Format two values. A table keeps only the keys that differ, and a path its last part if that differs."""
    if isinstance(first, dict) or isinstance(second, dict):
        first, second = first or {}, second or {}
        keys = [key for key in first | second if first.get(key) != second.get(key)]
        return [",".join(f"{key}:{one.get(key, 'default')}" for key in keys) for one in (first, second)]
    whole = ["default" if value is None else _COMMIT.sub(r"\1", str(value)) for value in (first, second)]
    short = [text.rpartition("/")[2] if text.startswith("/") else text for text in whole]
    return whole if short[0] == short[1] else short
