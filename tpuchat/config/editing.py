"""Changes settings in the text of a config file, and keeps its comments, order and formatting.

tomlkit takes a while to import, so import this module only when something is saved.
"""

from typing import Any

import tomlkit
from tomlkit.items import InlineTable, Table

from tpuchat.config import fields
from tpuchat.config.settings import model_key


def with_setting(source: str, model: str | None, name: str, value: Any) -> str:
    """Return `source` with a setting in `model`'s section, or at the top level. A value of None removes it."""
    if source and not source.endswith("\n"):
        source += "\n"
    if model and value is not None:
        source = _with_section(source, model)
    document = tomlkit.parse(source)
    table = _section(document, model) if model else document
    if table is None:
        return source
    # A file may spell a name with dashes, or in two ways at once.
    keys = [key for key in table if key != "models" and fields.find(key).name == name]
    for key in keys:
        _replace(table, key, value)
    if keys or value is None:
        return document.as_string()
    table[name] = _item(value)
    return _above_comments_on_next_section(source, document.as_string())


def _section(document: tomlkit.TOMLDocument, model: str) -> Any:
    """Return the model's section, however its key spells the model. Of several, the last is the one that is read."""
    sections = document.get("models", {})
    return next((sections[key] for key in reversed(list(sections)) if model_key(key) == model), None)


def _with_section(source: str, model: str) -> str:
    document = tomlkit.parse(source)
    if _section(document, model) is not None:
        return source
    if isinstance(sections := document.get("models"), InlineTable):
        sections[model] = tomlkit.inline_table()
        return document.as_string()
    # tomlkit would put the header right after any dotted `models` key, where it would capture the keys that follow.
    gap = "\n" if source and not source.endswith("\n\n") else ""
    return f"{source}{gap}[models.{tomlkit.string(model).as_string()}]\n"


def _replace(table: Any, key: str, value: Any) -> None:
    old = table[key]
    has_a_header = isinstance(old, Table) and not old.is_super_table()
    if isinstance(old, dict) and (value or has_a_header):
        # Change it entry by entry. A header stays even if it is left empty, since the comments below belong to it.
        entries = value or {}
        for entry, entry_value in entries.items():
            if entry not in old or old[entry] != entry_value:
                old[entry] = _item(entry_value)
        for entry in [entry for entry in old if entry not in entries]:
            del old[entry]
    elif value is None:
        del table[key]
    elif old != value:
        table[key] = _item(value)


def _item(value: Any) -> Any:
    """Return a value in a form that takes one line, so that it can stand anywhere."""
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update({key: _item(entry) for key, entry in value.items()})
        return inline
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_item, value))
        return array
    return tomlkit.item(value)


def _above_comments_on_next_section(before: str, after: str) -> str:
    """Move a new line up, if tomlkit has put it between a section's header and the comments that introduce it."""
    old, new = before.split("\n"), after.split("\n")
    at = next((index for index, (was, now) in enumerate(zip(old, new, strict=False)) if was != now), len(old))
    added = new[at : at + len(new) - len(old)]
    next_line = next((line.lstrip() for line in old[at:] if line.strip()), "")
    if not added or new != old[:at] + added + old[at:] or not next_line.startswith("["):
        return after
    if old[at].strip():  # Comments that a blank line parts from the header are not about it.
        while at and old[at - 1].lstrip().startswith("#"):
            at -= 1
    last_text = next((index for index in reversed(range(at)) if old[index].strip()), None)
    if last_text is not None and not old[last_text].lstrip().startswith("#"):
        at = last_text + 1
    gap = [""] if old[at].strip() else []
    return "\n".join([*old[:at], *filter(str.strip, added), *gap, *old[at:]])
