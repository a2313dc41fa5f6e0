"""The table of settings, read off the option structs, and the one place where a value is checked."""

import typing
from dataclasses import dataclass
from typing import Any

import msgspec

from tpuchat.errors import BadInput, nearest
from tpuchat.protocol.options import EngineOptions, Preferences, Sampling
from tpuchat.text import one_line

_ANY_TEXT = "text"
_DTYPE_SHORTHANDS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SWITCHES = {"on": True, "yes": True, "off": False, "no": False}


@dataclass(frozen=True)
class Field:
    name: str
    owner: type[msgspec.Struct]
    type: Any
    default: Any
    description: str
    expects: str
    choices: tuple[str, ...]

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def repeats(self) -> bool:
        return isinstance(self.default, tuple)

    def parse(self, value: object) -> Any:
        """Check a value from TOML, or convert one that was typed."""
        given = value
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
            msgspec.json.encode(parsed)  # Refuses bytes of a command line that are not UTF-8.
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
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    expects = meta.extra["expects"] or ("true or false" if kind is bool else _ANY_TEXT)
    if choices:
        expects = f"one of {', '.join(choices)}"
    default = getattr(owner(), field.name)
    return Field(field.name, owner, field.type, default, meta.description, expects, choices)


FIELDS = {
    field.name: _describe(owner, field)
    for owner in (Sampling, Preferences, EngineOptions)
    for field in msgspec.structs.fields(owner)
}


def find(name: str) -> Field:
    try:
        return FIELDS[name.replace("-", "_")]
    except KeyError:
        raise BadInput(f"There is no setting called {name!r}.", nearest(name, FIELDS)) from None
