"""The current settings, merged from flags, `/set`, the config file and defaults."""

import os
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from tpuchat import paths
from tpuchat.config import fields, json_schema, templates
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.options import EngineOptions, Preferences, Sampling, Templating

Values = dict[str, Any]
OF_ONE_MODEL = ("revision", "tp_rules", "trust_remote_code", "adapter", "tokenizer", "chat_template")
FILE_SETTINGS = ("chat_template", "json_schema")
UNSET_BY_OFF = ("adapter", "tokenizer", *FILE_SETTINGS)  # Each names a model or a file.
_Options = TypeVar("_Options", bound=msgspec.Struct)


@dataclass(frozen=True)
class Settings:
    """Immutable layers of settings.

    From highest priority to lowest, the layers are `chosen`, `inherited`, `held`, the model's section of
    `by_model`, `remembered`, `general` and `fallback`.
    """

    chosen: Values = field(default_factory=dict)  # Set in this run, by a flag or `/set`.
    general: Values = field(default_factory=dict)  # The top level of the config file.
    by_model: dict[str, Values] = field(default_factory=dict)  # The config file's section for each model.
    inherited: Values = field(default_factory=dict)  # From a running engine or a continued chat.
    held: Values = field(
        default_factory=dict
    )  # What a save has replaced in the file. It holds until the model changes.
    fallback: Values = field(default_factory=dict)  # A front end's own defaults.
    remembered: Values = field(default_factory=dict)  # The last model used, and a theme that was picked in the app.

    @classmethod
    def load(cls, chosen: Values) -> Self:
        """Read the config file, and apply `chosen` on top of it."""
        path = paths.config_file()
        general, by_model = parse_config(read_text(path) if path.exists() else "", path)
        return cls(general=general, by_model=by_model, remembered=_remembered()).changed(chosen)

    def changed(self, values: Values) -> Self:
        """Return a copy with `values` validated and set. A value of None unsets what was set in this run."""
        chosen, inherited = dict(self.chosen), dict(self.inherited)
        held = {} if "model" in values else dict(self.held)
        for name, value in values.items():
            setting = fields.find(name)
            inherited.pop(setting.name, None)
            held.pop(setting.name, None)
            if value is None:
                chosen.pop(setting.name, None)
            else:
                chosen[setting.name] = setting.parse(value)
        return replace(self, chosen=chosen, inherited=inherited, held=held)

    def values_to_undo(self, values: Values) -> Values:
        """Return the values that restore these settings after `changed(values)`."""
        current = self.held | self.inherited | self.chosen | {"model": self.engine.model}
        return {name: current.get(fields.find(name).name) for name in values}

    def adopting(self, running: EngineOptions) -> Self:
        """Return a copy with a running engine's options, except for those that were set in this run."""
        with_model = self.inheriting({"model": running.model})
        configured, actual = map(msgspec.structs.asdict, (with_model.engine, running))
        # Inherit only what differs from the config file, so that another model's section can apply later.
        return with_model.inheriting({name: value for name, value in actual.items() if value != configured[name]})

    def inheriting(self, values: Values) -> Self:
        """Return a copy in which `values` override the config file, but not what was set in this run."""
        return replace(self, inherited=self.inherited | values)

    def forgetting(self, name: str) -> Self:
        """Return a copy without the remembered model or theme."""
        return replace(self, remembered={key: value for key, value in self.remembered.items() if key != name})

    @property
    def values(self) -> Values:
        """All layers merged, with the names of models and files normalized."""
        below, above = self.fallback | self.general | self.remembered, self.held | self.inherited | self.chosen
        model = (below | above).get("model")
        model = model and model_key(model)
        values = below | self.by_model.get(model or "", {}) | above
        for name in UNSET_BY_OFF:
            normalize = _absolute if name in FILE_SETTINGS else model_key
            values[name] = None if values.get(name) in (None, "", "off") else normalize(values[name])
        return values | {"model": model}

    @property
    def engine(self) -> EngineOptions:
        return self._gather(EngineOptions)

    @property
    def sampling(self) -> Sampling:
        return self._gather(Sampling)

    @property
    def templating(self) -> Templating:
        return self._gather(Templating)

    @property
    def preferences(self) -> Preferences:
        return self._gather(Preferences)

    def read_template(self) -> str | None:
        """Read the user's chat template. That is done for each request, so that a change to the file always counts."""
        return None if self.preferences.raw else templates.read_template(self.templating.chat_template)

    def read_schema(self) -> str | None:
        """Read the JSON schema for replies. Like the template, it is read for each request."""
        return json_schema.read(self.sampling.json_schema)

    def check_files(self) -> None:
        """Raise BadInput if the template or the schema cannot be read, so that this is known before any work."""
        self.read_template()
        self.read_schema()

    def _gather(self, owner: type[_Options]) -> _Options:
        return owner(**{name: value for name, value in self.values.items() if fields.FIELDS[name].owner is owner})


def model_key(model: str) -> str:
    """Normalize a model's name: a local path becomes absolute, and a Hub URL becomes a Hub id."""
    model = model.strip().removeprefix("https://huggingface.co/")
    if model.startswith("gs://"):
        return "gs://" + model.removeprefix("gs://").rstrip("/")
    with suppress(OSError, RuntimeError):
        path = Path(model).expanduser()
        is_of_a_local_run = path.name.startswith("checkpoint-") and path.parent.is_dir() and path.parent != Path()
        if model and (path.exists() or is_of_a_local_run or model.startswith((".", "/", "~"))):
            return str(path.resolve())
    return model.rstrip("/")


def _absolute(path: str) -> str:
    """Return a path that still names the file when the chat is continued from another folder."""
    return os.path.abspath(os.path.expanduser(path))


def remember(**values: str) -> None:
    """Save a model or a theme as the default for the next run."""
    with suppress(OSError):  # This is only a convenience, so a full disk is not an error.
        paths.write_atomically(paths.remembered_file(), msgspec.json.encode(_remembered() | values))


def forget(name: str) -> None:
    """Drop the remembered model or theme, so that the config file's top level decides the next run's."""
    if (values := _remembered()).pop(name, None) is not None:
        with suppress(OSError):
            paths.write_atomically(paths.remembered_file(), msgspec.json.encode(values))


def _remembered() -> Values:
    try:
        values = msgspec.json.decode(paths.remembered_file().read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):
        return {}
    return {name: value for name, value in values.items() if name in fields.FIELDS}


def parse_config(source: str, path: Path) -> tuple[Values, dict[str, Values]]:
    """Return the top-level values of a config file's text, and its section for each model. Errors name `path`."""
    try:
        table = tomllib.loads(source)
        sections = table.pop("models", {})
        if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
            fix = 'Write [models."Qwen/Qwen3-8B"].'
            raise BadInput(f"{path}: `models` must hold a section for each model.", fix)
        by_model = {model_key(name): _checked(part, f'{path}, [models."{name}"]') for name, part in sections.items()}
        return _checked(table, str(path)), by_model
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.", "Correct that line.") from error
    except RecursionError as error:  # Dotted keys parse at any depth, and then overflow while they are checked.
        raise BadInput(f"{path} is nested too deeply.", "Write each setting as NAME = VALUE.") from error
    except ValueError as error:
        cause = f"{path} holds a value that cannot be read: {str(error).partition(';')[0]}."
        raise BadInput(cause, "Correct that value.") from error


def _checked(table: Values, where: str) -> Values:
    try:
        return Settings().changed(table).chosen
    except BadInput as error:
        raise BadInput(f"{where}: {error.problem.cause}", error.problem.fix) from None
