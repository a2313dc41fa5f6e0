"""Saves settings to the config file, and brings the running settings in line with what was saved."""

import codecs
import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tpuchat import files, paths
from tpuchat.config.chat_settings import CODE_PERMISSIONS
from tpuchat.config.fields import FIELDS
from tpuchat.config.settings import OF_ONE_MODEL, Settings, Values, forget, parse_config
from tpuchat.errors import BadInput, Failure

_UNTOUCHED = "The file was left as it is."
# The mark of UTF-32-LE begins with that of UTF-16-LE, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}


def obstacle(name: str, value: object, *, for_every_model: bool) -> str:
    """Return why a value must not be saved at the top level, or in a model's section. It is empty if it may be."""
    if name == "model":
        return "The model needs no saving: tpuchat starts with the one that was used last."
    if for_every_model and name in CODE_PERMISSIONS and value:
        return f"{name} lets code from the Hub run, so it is saved for one model at a time."
    if for_every_model and name in OF_ONE_MODEL and name not in CODE_PERMISSIONS:
        return f"{name} would be wrong for other models, so it is saved for one model at a time."
    if not for_every_model and name == "theme":
        return "The theme is saved for every model, because it does not change when the model does."
    return ""


def save(settings: Settings, values: Values, model: str | None) -> Settings:
    """Write `values` to `model`'s section of the config file, or to its top level. None removes a setting.

    Return the settings with the same values in effect as before, so that saving never has to load anything. Those
    that the file now gives count as coming from it.
    """
    for name, value in values.items():
        if value is not None and (why := obstacle(name, value, for_every_model=model is None)):
            raise BadInput(why)
    written = _write(
        {name: None if value is None else FIELDS[name].parse(value) for name, value in values.items()}, model
    )
    # Take only these values from the file. Other edits to it wait for the next run, as they do without a save.
    if model:
        section = _updated(settings.by_model.get(model, {}), written)
        saved = replace(settings, by_model=settings.by_model | {model: section})
    else:
        saved = replace(settings, general=_updated(settings.general, written))
        if values.get("theme"):  # A theme that was picked in the app would outrank the one that is saved.
            forget("theme")
            saved = saved.forgetting("theme")
    saved = saved.changed(dict.fromkeys(values))
    before, after = _in_effect(settings), _in_effect(saved)
    kept = {name: before[name] for name in values if name != "theme" and before[name] != after[name]}
    still_chosen = {name: settings.chosen[name] for name in kept if name in settings.chosen}
    return replace(saved, held=saved.held | kept).changed(still_chosen)


def is_readable_by_others() -> bool:
    with suppress(OSError):
        return bool(paths.config_file().stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))
    return False


def _in_effect(settings: Settings) -> Values:
    return {name: field.default for name, field in FIELDS.items()} | settings.values


def _updated(layer: Values, changes: Values) -> Values:
    return {name: value for name, value in (layer | changes).items() if value is not None}


def _write(values: Values, model: str | None) -> Values:
    """Edit the file as it is on disk now. Return what it then holds for these names, with None for nothing."""
    path = paths.config_file()
    try:
        original = path.read_bytes() if path.exists() else b""
        source = files.read_text(path) if original else ""
        edited, section = _edited(source, path, values, model)
        _replace_file(Path(os.path.realpath(path)), _encoded_like(original, edited))
    except OSError as error:
        raise Failure(f"Cannot save to {path}: {error.strerror}.", "Check its permissions and the disk.") from error
    except BadInput as error:
        raise BadInput(error.problem.cause, f"{_UNTOUCHED} {error.problem.fix}") from error
    return {name: section.get(name) for name in values}


def _edited(source: str, path: Path, values: Values, model: str | None) -> tuple[str, Values]:
    """Return the new text and the edited section's values, after checking that nothing else reads differently."""
    from tomlkit.exceptions import TOMLKitError

    from tpuchat.config.editing import with_setting

    def sections_of(text: str) -> dict[str | None, Values]:
        general, by_model = parse_config(text, path)
        return {None: general, model: {} if model else general} | dict(by_model.items())

    expected = sections_of(source)
    with suppress(TOMLKitError, BadInput, ValueError):
        for name, value in values.items():
            source = with_setting(source, model, name, value)
        found = sections_of(source)
        emptied: Values = {name: {} for name in values if values[name] is None and found[model].get(name) == {}}
        if found == expected | {model: _updated(expected[model], values | emptied)}:
            return source, found[model]
    cause = f"{' and '.join(values)} cannot be written to {path} so that it reads back the same."
    raise BadInput(cause, "TOML has no null. If no value is null, edit the file by hand.")


def _encoded_like(original: bytes, text: str) -> bytes:
    """Encode text with the byte order mark, the encoding and the line ends of the original file."""
    mark, encoding = next((mark, encoding) for mark, encoding in _ENCODINGS.items() if original.startswith(mark))
    is_from_windows = "\r\n".encode(encoding) in original
    return mark + (text.replace("\n", "\r\n") if is_from_windows else text).encode(encoding)


def _replace_file(path: Path, data: bytes) -> None:
    """Replace a file in one step, and keep its permissions. A new file is private, since it may hold secret keys."""
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    if old and not (old.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise BadInput(f"{path} is read-only.", "Make it writable, or edit it by hand.")
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            if old:
                with suppress(OSError):  # Only root may give a file away.
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
