"""Reads the JSON schema that replies must match. Only the engine can tell whether it can be enforced."""

import json
from pathlib import Path
from typing import Any

from tpuchat.errors import BadInput, nearest
from tpuchat.files import read_setting_file
from tpuchat.text import one_line

MAX_BYTES = 1024**2
_EXAMPLE = 'Give an object such as {"type": "object", "properties": {"city": {"type": "string"}}}.'
# An object with none of these is more likely an example of the JSON than its schema.
_KEYWORDS = ("type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")


def read(name: str | None) -> str | None:
    """Return the schema in a file as JSON text. None gives None."""
    if name is None:
        return None
    if '{"' in "".join(name.split()):
        raise BadInput("json_schema takes the name of a file, and not the schema itself.", "Save the schema in one.")
    source = read_setting_file(Path(name), "a JSON schema", "Set json_schema to off for plain text.", MAX_BYTES)
    try:
        return as_text(json.loads(source), name)
    except json.JSONDecodeError as error:
        cause = f"{name} is not JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        raise BadInput(cause, _EXAMPLE) from error
    except (RecursionError, ValueError) as error:
        raise BadInput(f"{name} is nested too deeply, or has a number with too many digits.", _EXAMPLE) from error


def as_text(schema: Any, name: str) -> str:
    """Return a schema as JSON text. `name` is what messages call it. OpenAI's wrappers around it are taken off."""
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise BadInput(f"{name} is not a JSON schema, since it is not an object.", _EXAMPLE, about="json_schema")
    if schema and schema.keys().isdisjoint(_KEYWORDS):
        first = one_line(str(next(iter(schema))), 40)
        cause = f"{name} does not look like a JSON schema. It has {first}, but no keyword such as type or properties."
        raise BadInput(cause, nearest(first, _KEYWORDS, _EXAMPLE), about="json_schema")
    text = json.dumps(schema)
    if len(text) > MAX_BYTES:
        raise BadInput(f"{name} is over the limit of {MAX_BYTES:,} bytes.", "Give a smaller one.", about="json_schema")
    return text
