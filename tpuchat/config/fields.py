"""The table of settings, built from the structs in protocol/options.py. Every value is validated here."""

import typing
from dataclasses import dataclass
from typing import Any

import msgspec

from tpuchat.config import templates
from tpuchat.errors import BadInput, nearest
from tpuchat.protocol.options import EngineOptions, Preferences, Sampling, Templating
from tpuchat.text import one_line

_ANY_TEXT = "text"
_DTYPE_SHORTHANDS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SWITCHES = {"on": True, "yes": True, "off": False, "no": False}
_ALIASES = {"template_arg": "template_args"}  # As its flag is spelled.


@dataclass(frozen=True)
class Field:
    """One setting, which is a flag, a config key and a `/set` name."""

    name: str
    owner: type[msgspec.Struct]  # The struct that declares it.
    type: Any
    default: Any
    description: str
    expects: str  # The valid values in words, for help and error messages.
    choices: tuple[str, ...]

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def repeats(self) -> bool:
        """Whether the setting takes several values, so that its flag can be repeated."""
        return isinstance(self.default, tuple)

    def parse(self, value: object) -> Any:
        """Validate a value from TOML, or convert and validate a typed string. Raise BadInput if it is invalid."""
        if self.name == "template_args":
            return templates.parse_arguments(value)
        given = value
        if self.name == "thinking" and isinstance(value, bool):
            value = "on" if value else "off"
        if isinstance(value, str):
            if self.repeats:
                value = [value]
            elif self.is_switch:
                value = _SWITCHES.get(value.lower(), value)
            elif self.name == "dtype":
                value = _DTYPE_SHORTHANDS.get(value, value)
            elif self.expects != _ANY_TEXT:
                value = _number(value)
        try:
            parsed = msgspec.convert(value, self.type, strict=False)
            msgspec.json.encode(parsed)  # Raises if a command-line argument was not valid UTF-8.
        except (msgspec.ValidationError, UnicodeError):
            raise BadInput(f"{self.name} cannot be {one_line(ascii(given), 60)}.", f"Give {self.expects}.") from None
        return parsed


def _number(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _describe(owner: type[msgspec.Struct], field: msgspec.structs.FieldInfo) -> Field:
    kind, *_, meta = typing.get_args(field.type)
    if typing.get_args(kind)[1:] == (type(None),):  # The setting may be left unset.
        kind = typing.get_args(kind)[0]
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    expects = meta.extra["expects"] or ("true or false" if kind is bool else _ANY_TEXT)
    if choices:
        expects = f"one of {', '.join(choices)}"
    default = getattr(owner(), field.name)
    return Field(field.name, owner, field.type, default, meta.description, expects, choices)


FIELDS = {
    field.name: _describe(owner, field)
    for owner in (Sampling, Templating, Preferences, EngineOptions)
    for field in msgspec.structs.fields(owner)
}


def find(name: str) -> Field:
    """Look up a setting, spelled with dashes or underscores. Raise BadInput if there is none."""
    key = name.replace("-", "_")
    try:
        return FIELDS[_ALIASES.get(key, key)]
    except KeyError:
        fix = nearest(name, FIELDS, "`tpuchat chat --help` lists the settings, and so does /set in the app.")
        raise BadInput(f"There is no setting called {name!r}.", fix) from None
