"""Reads the template settings that users give: KEY=VALUE arguments, and the file of a chat template."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from tpuchat.errors import BadInput
from tpuchat.files import read_setting_file
from tpuchat.text import one_line

_EXAMPLE = "Write KEY=VALUE, as in enable_thinking=false. VALUE is JSON, or else a string."
# One KEY=VALUE of a line. The value runs up to the next KEY= that is not inside quotes.
_PAIR = re.compile(r"""\S(?:"(?:\\.|[^"\\])*"|(?<==)'[^']*'|(?!\s+\w+=).)*""", re.DOTALL)


def parse_arguments(given: object) -> dict[str, Any]:
    """Return template arguments from a table, from a list of KEY=VALUE, or from one line with any number of those."""
    if isinstance(given, str):
        given = [re.sub(r"^(\w+=)'(.*)'$", r"\1\2", pair.strip()) for pair in _PAIR.findall(given)]
    if isinstance(given, list | tuple):
        given = dict(_parse_pair(str(pair)) for pair in given)
    if not isinstance(given, dict):
        raise BadInput(f"template_args cannot be {one_line(ascii(given), 60)}.", _EXAMPLE)
    return {key: _checked(key, value) for key, value in given.items()}


def format_arguments(arguments: dict[str, Any]) -> str:
    """Return a line that `parse_arguments` reads back."""
    return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


def read_template(name: str | None) -> str | None:
    """Return the template in a Jinja file, or in a JSON file such as tokenizer_config.json. None gives None."""
    if name is None:
        return None
    path = Path(name)
    source = read_setting_file(path, "a chat template", "Set chat_template to off to use the model's own.")
    if path.suffix.lower() == ".json":
        source = _from_json(source, path)
    if not source.strip():
        raise BadInput(f"{path} holds no chat template.", "Give a Jinja file, such as a model's chat_template.jinja.")
    return source


def _parse_pair(pair: str) -> tuple[str, Any]:
    key, has_value, value = pair.partition("=")
    if not has_value:
        raise BadInput(f"{one_line(ascii(pair), 60)} is not a template argument.", _EXAMPLE)
    if value in ("True", "False", "None"):  # As strings, all three would count as true.
        fix = f'Write {"null" if value == "None" else value.lower()}, or "{value}" with its quotes for the string.'
        raise BadInput(f"{value} in the template argument {one_line(key, 60)} is Python, not JSON.", fix)
    if key.startswith("enable_") and value.lower() in ("off", "no"):
        cause = f"{value} in the template argument {one_line(key, 60)} is a string, which counts as true."
        raise BadInput(cause, "Write false.")
    try:
        return key.strip(), msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return key.strip(), value


def _checked(key: str, value: object) -> Any:
    """Return the value as plain JSON types, after checking that it can be stored and sent."""
    if not key.isidentifier():
        raise BadInput(f"{one_line(ascii(key), 60)} cannot be the name of a template's variable.", _EXAMPLE)
    try:
        msgspec.msgpack.encode(value)
        return msgspec.json.decode(msgspec.json.encode(value))
    except (UnicodeError, OverflowError, RecursionError) as error:
        cause = f"The template argument {key} has text that is not UTF-8, a huge number, or too much nesting."
        raise BadInput(cause, _EXAMPLE) from error


def _from_json(source: str, path: Path) -> str:
    class NamedTemplate(msgspec.Struct):
        name: str
        template: str

    class Config(msgspec.Struct):
        chat_template: str | list[NamedTemplate] | None = None

    try:
        found = msgspec.json.decode(source, type=Config).chat_template or ""
    except (msgspec.DecodeError, RecursionError) as error:
        fix = "Give a Jinja file, or a JSON object with a chat_template."
        raise BadInput(f"Cannot read a chat template from {path}: {error}.", fix) from error
    return found if isinstance(found, str) else next((one.template for one in found if one.name == "default"), "")
