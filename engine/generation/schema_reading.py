"""Reads a JSON schema as its author most likely meant it, where the standard is more lenient."""

import copy
from collections.abc import Iterator
from typing import Any

from tpuchat.errors import nearest
from tpuchat.text import one_line

Schema = dict[str, Any]
_ASKS_FOR_OTHERS = {"additionalProperties", "patternProperties", "minProperties", "unevaluatedProperties"}
_KEYWORDS = _ASKS_FOR_OTHERS | {
    *("type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "definitions"),
    *("properties", "required", "maxProperties", "propertyNames", "dependentRequired", "dependentSchemas"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "contentEncoding", "contentMediaType"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
}


def notices_of(schema: Schema) -> list[str]:
    """Point out the keys that the standard has us ignore, since most are typos."""
    keys = dict.fromkeys(key for part in _parts(schema) for key in part)
    unknown = [one_line(key, 40) for key in keys if key not in _KEYWORDS and not key.startswith(("$", "x-"))]
    advice = 'The fields of an object go under "properties".'
    return [
        f"The JSON schema's {key} is no keyword, so it is ignored. {nearest(key, _KEYWORDS, advice)}"
        for key in unknown[:3]
    ]


def closed(schema: Schema) -> Schema:
    """Return a copy in which each object that lists its properties, and says nothing of others, allows no others.

    The standard allows them, and so do the schemas that pydantic writes, but a small model will invent properties until
    it runs out of tokens. Whatever matches the copy also matches the given schema.
    """
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema))
    if not any(map(_merges_objects, parts)):
        for part in filter(_lists_all_it_needs, parts):
            part["additionalProperties"] = False
            part.setdefault("type", "object")  # With no type, any string or number would match too.
    return schema


def _lists_all_it_needs(part: Schema) -> bool:
    match part.get("properties"), part.get("required", []):
        case dict(listed), list(required) if listed and _ASKS_FOR_OTHERS.isdisjoint(part):
            return all(str(name) in listed for name in required)
    return False


def _merges_objects(part: Schema) -> bool:
    """Whether one object's properties may be listed in several places. Closing each would then ban the others'."""
    has_its_own = "properties" in part or "required" in part
    return "allOf" in part or "oneOf" in part or (has_its_own and ("$ref" in part or "anyOf" in part))


def _parts(value: Any) -> Iterator[Schema]:
    """Yield a schema, and every schema inside it."""
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        yield value
        for keyword in ("items", "prefixItems", "anyOf", "additionalProperties"):
            yield from _parts(value.get(keyword))
        for keyword in ("properties", "$defs", "definitions"):
            if isinstance(by_name := value.get(keyword), dict):
                yield from _parts(list(by_name.values()))
