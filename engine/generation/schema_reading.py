"""Keeps a model from adding properties that a JSON schema does not list.

JSON Schema allows them by default, and so do the schemas that pydantic writes. Few users mean that, and a small model
will invent properties until it runs out of tokens. Whatever matches the narrower schema also matches the given one.
"""

import copy
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
_ASKS_FOR_OTHERS = {"additionalProperties", "patternProperties", "minProperties", "unevaluatedProperties"}


def closed(schema: Schema) -> Schema:
    """Return a copy in which each object that lists its properties, and says nothing of others, allows no others."""
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema))
    if not any(map(_merges_objects, parts)):
        for part in filter(_lists_all_it_needs, parts):
            part["additionalProperties"] = False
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
