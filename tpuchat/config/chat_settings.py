"""The settings that a chat remembers, and how they are taken on again when it is continued."""

from contextlib import suppress

import msgspec

from tpuchat.config.fields import FIELDS
from tpuchat.config.settings import UNSET_BY_OFF, Settings, Values
from tpuchat.errors import BadInput
from tpuchat.protocol.options import EngineOptions, Sampling

CODE_PERMISSIONS = ("trust_remote_code", "kernels")  # Permission to run code from the Hub is never remembered.
_FOR_REPLIES = (*Sampling.__struct_fields__, "thinking", "template_args", "raw", "logprobs")
_FOR_ITS_MODEL = ("chat_template",)  # It applies to the next reply, but would be wrong for another model.
_FOR_THE_ENGINE = tuple(name for name in EngineOptions.__struct_fields__ if name not in ("model", *CODE_PERMISSIONS))


def to_remember(settings: Settings) -> Values:
    """What was set by a flag or `/set`, or taken from a chat or an engine, as JSON. The config file is left out."""
    values, given = settings.values, settings.inherited | settings.chosen
    values |= {name: values[name] or "off" for name in UNSET_BY_OFF}
    kept = _FOR_REPLIES + _FOR_ITS_MODEL + _FOR_THE_ENGINE
    names = (name for name in kept if name in given and values[name] is not None)
    remembered: Values = msgspec.json.decode(msgspec.json.encode({name: values[name] for name in names}))
    return remembered


def for_continued_chat(settings: Settings, model: str, remembered: Values) -> Settings:
    """Apply a chat's settings, which this run's outrank. If this run names another model, skip the engine settings."""
    settings = settings.inheriting({"model": model} if model else {})
    names = _FOR_REPLIES + (_FOR_ITS_MODEL + _FOR_THE_ENGINE if settings.engine.model == model else ())
    return settings.inheriting(_parsed(remembered, names))


def for_opened_chat(settings: Settings, model: str, remembered: Values) -> tuple[Settings, list[str]]:
    """Replace the reply settings with a chat's, and return notices of the differences. Nothing is loaded unasked."""
    names = _FOR_REPLIES + (_FOR_ITS_MODEL if settings.engine.model == model else ())
    switched = settings.changed(dict.fromkeys(names)).inheriting(_parsed(remembered, names))
    its_own = for_continued_chat(settings.changed(dict.fromkeys(("model", *_FOR_THE_ENGINE))), model, remembered)
    notices = []
    if applied := _differences(settings, switched, names):
        notices.append(f"This chat's settings now apply: {applied}.")
    if not_applied := _differences(settings, its_own, ("model", "adapter", "tokenizer")):
        notices.append(f"This chat used {not_applied}. New replies will use the model that is loaded now.")
    return switched, notices


def _parsed(remembered: Values, names: tuple[str, ...]) -> Values:
    values = {}
    for name in remembered.keys() & names:
        with suppress(BadInput):  # A later version may have stored a value that this one does not know.
            values[name] = FIELDS[name].parse(remembered[name])
    return values


def _differences(before: Settings, after: Settings, names: tuple[str, ...]) -> str:
    old, new = before.values, after.values
    differing = (name for name in names if old.get(name) != new.get(name))
    return ", ".join(f"{name} {'unset' if new.get(name) is None else new[name]}" for name in differing)
