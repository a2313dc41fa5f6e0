"""Works out each setting's value, where that comes from, and which other values it outranks."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from tpuchat.config.fields import FIELDS, Field
from tpuchat.config.settings import Settings, Values
from tpuchat.config.templates import format_arguments
from tpuchat.protocol.records import Loaded
from tpuchat.text import plural

SECRET = "watermark_keys"


class Source(Enum):
    """Where a value can come from, from the highest priority to the lowest. Each value is the words for the user."""

    CHAT = "this chat"
    RUN = "set in this run"
    INHERITED = "carried over"
    HELD = "until the next start"
    MODEL_SECTION = "saved for this model"
    REMEMBERED = "last used"
    TOP_LEVEL = "saved for all models"
    MODEL = "the model"
    DEFAULT = "default"


@dataclass(frozen=True)
class Sourced:
    """One setting's value from each source that gives one."""

    field: Field
    layers: dict[Source, Any]  # Every value that is given for it, starting with the one that is in effect.
    outcome: str = ""  # What the engine made of `auto`, or of no value.

    @property
    def source(self) -> Source:
        return next(iter(self.layers))

    @property
    def value(self) -> Any:
        return self.layers[self.source]

    @property
    def is_given(self) -> bool:
        """Whether the value is the user's, from any source."""
        return self.source not in (Source.MODEL, Source.DEFAULT)

    @property
    def is_unsaved(self) -> bool:
        """Whether the user gave this value, and the config file does not hold it."""
        is_passing = self.source in (Source.CHAT, Source.RUN, Source.INHERITED, Source.REMEMBERED)
        return is_passing and self.value is not None and self.field.name != "model"

    def typed(self, value: Any) -> str:
        """Return a value of this setting as the user would type it."""
        if isinstance(value, tuple):
            return " ".join(_quoted(word) if isinstance(word, str) else str(word) for word in value)
        if isinstance(value, dict):
            return format_arguments(value)
        if self.field.is_switch:
            return "on" if value else "off"
        return "" if value is None else str(value)

    def shown(self, value: Any) -> str:
        """Return a value for display. It is the same as the typed one, except that secret keys are only counted."""
        return f"{plural(len(value), 'key')}, hidden" if self.field.name == SECRET and value else self.typed(value)


def trace(
    settings: Settings, loaded: Loaded | None, *, system: str | None, theme: str, default_theme: str
) -> dict[str, Sourced]:
    """Return every setting by name. `system` and `theme` are those in use, which the chat and the app keep."""
    of_model = {name: getattr(loaded.sampling, name) for name in loaded.sampling_from_model} if loaded else {}
    layers = {
        Source.RUN: settings.chosen,
        Source.INHERITED: settings.inherited,
        Source.HELD: settings.held,
        Source.MODEL_SECTION: settings.by_model.get(settings.engine.model or "", {}),
        Source.REMEMBERED: settings.remembered,
        Source.TOP_LEVEL: settings.general,
        Source.MODEL: of_model,
    }
    outcomes, traced = _outcomes(loaded), {}
    for name, field in FIELDS.items():
        found = {source: values[name] for source, values in layers.items() if name in values}
        if Source.MODEL in found:  # The engine takes an empty value as no value.
            found = {source: value for source, value in found.items() if value not in (None, ())} or found
        else:
            found[Source.DEFAULT] = _default(field, {"theme": default_theme} | settings.fallback, loaded)
        top = next(iter(found.values()))
        if name == "system" and (system or "") != (top or ""):
            found = {Source.CHAT: system or ""} | found
        elif name == "theme" and top != theme:
            found = {Source.RUN: theme} | {source: value for source, value in found.items() if source != Source.RUN}
        traced[name] = Sourced(field, found, outcomes.get(name, "") if top in (None, "auto") else "")
    return traced


def _default(field: Field, fallback: Values, loaded: Loaded | None) -> Any:
    if field.default is None and loaded and hasattr(loaded.sampling, field.name):
        return getattr(loaded.sampling, field.name)
    return fallback.get(field.name, field.default)


def _outcomes(loaded: Loaded | None) -> dict[str, str]:
    if not loaded:
        return {}
    setup = loaded.setup
    outcomes = {"device": setup.device, "dtype": setup.dtype, "tp": setup.tp_size, "context": setup.context}
    outcomes |= {"revision": (setup.revision or "")[:12], "adapter": setup.adapter or ""}
    return {name: str(value) for name, value in outcomes.items()}


def _quoted(word: str) -> str:
    """Quote a word as `/set` reads it. A double quote inside it stands between single ones."""
    return '"' + word.replace("\n", "\\n").replace('"', '"\'"\'"') + '"'
