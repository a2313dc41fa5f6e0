"""Parses tp_plan overrides from flags, or from a file of JSON, TOML or Python. The Python is never executed."""

import ast
import json
import re
import textwrap
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.text import one_line

_EXAMPLE = 'Write JSON, TOML or a Python dict, as in {"layers.*.mlp.up_proj": "colwise"}.'
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # A code fence that was copied from Markdown.
_WRAPPERS = ("tp_plan", "tp_rules", "base_model_tp_plan")


def from_flags(flags: Iterable[str]) -> dict[str, str]:
    """Parse `PATTERN=STYLE` strings into a dict of styles by pattern."""
    rules = {}
    for flag in flags:
        pattern, _, style = (part.strip(" \"'") for part in flag.partition("="))
        if not pattern or not style:
            raise BadInput(f"{flag!r} is not a rule.", "Write PATTERN=STYLE, as in 'layers.*.mlp.up_proj=colwise'.")
        rules[pattern] = style
    return rules


def from_file(path: Path) -> dict[str, str]:
    """Parse a file into a dict of styles by pattern, trying each supported language in turn."""
    source = _FENCE.sub("", read_text(path)).strip("\n")
    if not source.strip():
        raise BadInput(f"{path} is empty.", _EXAMPLE)
    try:
        return dict(_flatten(_unwrap(_parse(source, path)), "", path))
    except (RecursionError, MemoryError) as error:  # Python's own parser reports a full stack as MemoryError.
        raise BadInput(f"{path} is nested too deeply to be a tp_plan.", _EXAMPLE) from error


def _parse(source: str, path: Path) -> object:
    parse_errors = []
    for language, parse in (("JSON", json.loads), ("TOML", tomllib.loads), ("Python", _python_dict)):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, OverflowError) as error:
            parse_errors.append(f"As {language}: {error}.")
    raise BadInput("\n".join([f"{path} is not a tp_plan.", *parse_errors]), _EXAMPLE)


def _python_dict(source: str) -> object:
    """Return the first dict literal in the source, which may be an assignment or a DistributedConfig(...) call."""
    source = textwrap.dedent(source)
    with suppress(SyntaxError, ValueError):
        lacks_braces = source.lstrip()[0] in "\"'"  # Only the entries of a dict were copied.
        return ast.literal_eval("{" + source + "\n}" if lacks_braces else source)
    nodes = list(ast.walk(ast.parse(source)))
    given = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "tp_plan"]
    for node in (*given, *nodes):
        if isinstance(node, ast.Dict):
            try:
                return ast.literal_eval(node)
            except ValueError:
                raise ValueError(f"the dict on line {node.lineno} holds code, and code is never run") from None
    raise ValueError("it holds no dict")


def _unwrap(table: object) -> object:
    """Return the plan inside a larger table, such as a config.json, or else the table itself."""
    if isinstance(table, dict):
        return next((table[name] for name in _WRAPPERS if name in table), table)
    return table


def _flatten(table: object, pattern: str, path: Path) -> Iterator[tuple[str, str]]:
    if isinstance(table, dict):  # TOML reads a key with bare dots as nested tables.
        for key, value in table.items():
            if not isinstance(key, str):
                raise BadInput(f"{path} is not a tp_plan: one of its patterns is not text.", _EXAMPLE)
            yield from _flatten(value, f"{pattern}.{key.strip()}".lstrip("."), path)
    elif pattern and isinstance(table, str):
        yield pattern, table.strip()
    else:
        kind = f"a value of the type {type(table).__name__}"
        found = f"{one_line(pattern, 120)} has {kind}, not a style" if pattern else f"it holds {kind}"
        raise BadInput(f"{path} is not a tp_plan: {found}.", _EXAMPLE)
