"""Finds the ways to complete a partly typed command: its name, a setting, a value, a model or a path."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tpuchat.config.fields import FIELDS
from tpuchat.config.settings import FILE_SETTINGS
from tpuchat.errors import Failure
from tpuchat.tui import commands, score_request
from tpuchat.tui.experiments import PROMPTS
from tpuchat.tui.widgets.completions import Offer, paths

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp

_MODEL_SETTINGS = ("model", "adapter", "tokenizer")


def offers(typed: str, app: "ChatApp") -> list[Offer]:
    if not typed.startswith("/") or "\n" in typed:
        return []
    name, space, argument = typed[1:].partition(" ")
    if not space:
        names = (command for command in commands.TABLE if command.name.startswith(name))
        return [
            Offer(f"/{one.name} ", one.usage, one.description)
            for one in sorted(names, key=lambda one: one.name != name)
        ]
    if not (command := commands.BY_NAME.get(name)):
        return []
    return _after(f"/{name} ", _arguments(command, argument, app))


def _arguments(command: commands.Command, typed: str, app: "ChatApp") -> Iterable[Offer]:
    if command.argument.strip("[]") == "FILE":
        return paths(typed)
    match command.name:
        case "model" | "inspect" | "check":
            return _values("model", typed, app)
        case "diff":
            earlier, space, last = typed.rpartition(" ")
            return _after(earlier + space, _values("model", last, app))
        case "score":
            return _score(typed, app)
        case "adapter" | "theme":
            return _values(command.name, typed, app)
        case "serve":
            return _matching(typed, ["off"]) if app.endpoint else []
        case "think":
            return _matching(typed, [*FIELDS["thinking"].choices, "default"])
        case "set":
            return _setting(typed, "=" if "=" in typed.partition(" ")[0] else " ", app)
        case "compare":
            earlier, space, last = typed.rpartition(" ")
            return _after(earlier + space, _word_of_compare(last, not earlier, app))
    return []


def _word_of_compare(typed: str, is_first: bool, app: "ChatApp") -> list[Offer]:
    """Offer settings and the file of prompts. That is named as `prompts=FILE`, or is the first word."""
    if typed.startswith(PROMPTS):
        return _after(PROMPTS, _quoted(paths(typed.removeprefix(PROMPTS))))
    file = [Offer(PROMPTS, "prompts", "A file of prompts to answer")] if PROMPTS.startswith(typed) else []
    return file + _setting(typed, "=", app) + (_quoted(paths(typed)) if is_first and typed else [])


def _quoted(found: Iterable[Offer]) -> list[Offer]:
    """Keep a path that has spaces or an apostrophe in one word."""
    return [offer._replace(text=f'"{offer.text}"') if {" ", "'"} & set(offer.text) else offer for offer in found]


def _score(typed: str, app: "ChatApp") -> list[Offer]:
    """Offer options, their values and files, until the line has become text."""
    earlier, space, last = typed.rpartition(" ")
    if not score_request.may_take_an_option(earlier):
        return list(paths(typed))  # A file's name may have spaces.
    name, has_value, value = last.partition("=")
    if has_value and name == "against":
        models = [] if "=" in value else _quoted(_values("model", value, app))
        found = _after("against=", [*models, *_setting(value, "=", app)])
    elif has_value and name == "run":
        found = _after("run=", _quoted(offer for offer in paths(value) if offer.text.endswith("/")))
    else:
        options = (Offer(f"{one}=", f"{one}=", does) for one, does in score_request.OPTIONS.items())
        found = [*(option for option in options if option.text.startswith(last)), *paths(last)]
    return _after(earlier + space, found)


def _setting(typed: str, separator: str, app: "ChatApp") -> list[Offer]:
    """Offer the names of settings, or after `separator` the values of one."""
    name, has_value, value = typed.partition(separator)
    if has_value:
        return _after(name + separator, _values(name, value, app))
    fields = sorted(
        (field for field in FIELDS.values() if field.name.startswith(name)), key=lambda one: one.name != name
    )
    return [Offer(field.name + separator, field.name, field.description) for field in fields]


def _values(setting: str, typed: str, app: "ChatApp") -> Iterator[Offer]:
    if setting in FILE_SETTINGS:
        yield from paths(typed)
    elif setting in _MODEL_SETTINGS:
        with suppress(Failure):  # A history that cannot be read is reported where it is opened.
            used = app.session.controller.adapters if setting == "adapter" else app.session.history.models()
            yield from _matching(typed, filter(None, used))
        yield from paths(typed, file_suffix=".gguf")
    elif setting == "theme":
        yield from _matching(typed, app.available_themes)
    elif setting in FIELDS:
        yield from _matching(typed, FIELDS[setting].choices)


def _matching(typed: str, choices: Iterable[str]) -> list[Offer]:
    return [Offer(choice, choice) for choice in choices if choice.startswith(typed)]


def _after(start: str, found: Iterable[Offer]) -> list[Offer]:
    return [offer._replace(text=start + offer.text) for offer in found]
