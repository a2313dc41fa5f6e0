"""tp_plan overrides as people paste them: JSON, TOML or a Python dict, which is parsed and never run."""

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

_EXAMPLE = 'Write JSON, TOML or a Python dict, as in {"layers.*.mlp.up_proj": "colwise"}.'
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # Copied along from a page of Markdown.
_WRAPPERS = ("tp_plan", "tp_rules", "base_model_tp_plan")


def from_flags(flags: Iterable[str]) -> dict[str, str]:
    rules = {}
    for flag in flags:
        pattern, _, style = (part.strip(" \"'") for part in flag.partition("="))
        if not pattern or not style:
            raise BadInput(f"{flag!r} is not a rule.", "Write PATTERN=STYLE, as in 'layers.*.mlp.up_proj=colwise'.")
        rules[pattern] = style
    return rules


def from_file(path: Path) -> dict[str, str]:
    source = _FENCE.sub("", read_text(path)).strip("\n")
    if not source.strip():
        raise BadInput(f"{path} is empty.", _EXAMPLE)
    parse_errors = []
    for language, parse in (("JSON", json.loads), ("TOML", tomllib.loads), ("Python", _python_dict)):
        try:
            table = parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError) as error:
            parse_errors.append(f"As {language}: {error}.")
        else:
            return dict(_flatten(_unwrap(table), "", path))
    raise BadInput("\n".join([f"{path} is not a tp_plan.", *parse_errors]), _EXAMPLE)


def _python_dict(source: str) -> object:
    """The first dict in the source, so that an assignment or a whole DistributedConfig(...) call will do."""
    source = textwrap.dedent(source)
    with suppress(SyntaxError, ValueError):
        return ast.literal_eval(f"{{{source}\n}}" if source.lstrip()[0] in "\"'" else source)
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
    if isinstance(table, dict):
        return next((table[name] for name in _WRAPPERS if name in table), table)
    return table


def _flatten(table: object, pattern: str, path: Path) -> Iterator[tuple[str, str]]:
    if isinstance(table, dict):  # TOML reads a key with bare dots as nested tables.
        for key, value in table.items():
            yield from _flatten(value, f"{pattern}.{str(key).strip()}".lstrip("."), path)
    elif pattern and isinstance(table, str):
        yield pattern, table.strip()
    else:
        found = f"{pattern} is {table!r}, not a style" if pattern else f"it holds a {type(table).__name__}"
        raise BadInput(f"{path} is not a tp_plan: {found}.", _EXAMPLE)
