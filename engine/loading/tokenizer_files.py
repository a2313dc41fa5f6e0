"""Decides whose tokenizer a model uses: the one that was asked for, its own, or one that a trainer left nearby."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from huggingface_hub import metadata_load

from tpuchat.catalog import gcs
from tpuchat.catalog.locate import locate_files
from tpuchat.catalog.source import Source
from tpuchat.config.settings import model_key
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.options import EngineOptions

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
_CHECKPOINT_NAME = re.compile(r"checkpoint-\d+")


class LocatedModel(Protocol):
    """The part of a LoadPlan that decides the tokenizer. It is known even of a model that cannot be loaded."""

    @property
    def options(self) -> EngineOptions: ...
    @property
    def source(self) -> Source: ...
    @property
    def adapter(self) -> Source | None: ...
    @property
    def config(self) -> Any: ...


class ModelFiles(NamedTuple):
    """A LocatedModel for the commands that read a model's files and make no LoadPlan."""

    options: EngineOptions
    source: Source
    adapter: Source | None
    config: Any


class Found(NamedTuple):
    source: Source
    notice: str = ""  # Set if the choice is a guess of ours.


def find(located: LocatedModel) -> Found:
    """Find the tokenizer's files. An adapter's come before the base's, since fine-tuning often changes them."""
    model, adapter, options = located.source, located.adapter, located.options
    if options.tokenizer:
        return Found(_named(options.tokenizer, options.trust_remote_code))
    if adapter and _has_vocabulary(adapter):
        return Found(adapter)
    adapters_run = _run_of(adapter) if adapter else None
    if adapter and adapters_run and _has_vocabulary(adapters_run):
        return _borrowed(adapter, adapters_run, "its training run")
    if model.gguf or _has_tokenizer(model):
        return _borrowed(adapter, model, "its base model") if adapter and adapters_run else Found(model)
    if (run := _run_of(model)) and _has_tokenizer(run):
        return _borrowed(model, run, "its training run")
    for name in _declared_bases(model, run):
        with suppress(Failure):
            return _borrowed(model, _named(model_key(name), options.trust_remote_code), "its base model")
    fix = "Name one with --tokenizer MODEL, or save it into the model's folder with save_pretrained."
    raise BadInput(f"{model.name} has no tokenizer files.", fix)  # transformers would make an empty tokenizer.


def _named(name: str, with_code: bool) -> Source:
    """Find a tokenizer by its folder, Hub id or gs:// URL. Unlike a model, it needs no config.json."""
    fix = "Give --tokenizer a Hub id, a gs:// URL, or a folder that a tokenizer's save_pretrained wrote."
    if not Path(name).is_absolute():
        source = locate_files(name, with_code, is_enough=_has_tokenizer)
    elif Path(name).is_dir():
        source = Source(name, Path(name))
    else:
        raise BadInput(f"{name} is not a folder." if Path(name).exists() else f"There is no folder {name}.", fix)
    if not _has_tokenizer(source):
        raise BadInput(f"{name} has no tokenizer files.", fix)
    return source


def _borrowed(owner: Source, lender: Source, relation: str) -> Found:
    notice = f"{owner.name} has no tokenizer, so that of {relation}, {lender.name}, is used. --tokenizer names another."
    return Found(lender, notice)


def _has_vocabulary(source: Source) -> bool:
    return any(map(source.has, _VOCABULARY_FILES))


def _has_tokenizer(source: Source) -> bool:
    """A config may be enough, since it can name a class that has files of its own or needs none."""
    return _has_vocabulary(source) or source.has("tokenizer_config.json")


def _run_of(checkpoint: Source) -> Source | None:
    """Return the output folder of the training run, if this is one of its checkpoints."""
    if checkpoint.commit is None and _CHECKPOINT_NAME.fullmatch(checkpoint.folder.name):
        return Source(str(checkpoint.folder.parent), checkpoint.folder.parent)
    run, _, name = checkpoint.name.rpartition("/")
    if gcs.is_url(run) and _CHECKPOINT_NAME.fullmatch(name):
        with suppress(Failure):
            return locate_files(run, with_code=False, is_enough=_has_tokenizer)
    return None


def _declared_bases(model: Source, run: Source | None) -> Iterator[str]:
    """Yield the models that this one says it was trained from, in its config or in a model card."""
    names = [model.table("config.json").get("_name_or_path")]
    for source in filter(None, (model, run)):
        with suppress(Exception):  # There may be no card, or one whose YAML is broken.
            declared = (metadata_load(source.folder / "README.md") or {}).get("base_model")
            # A merge of several models has no one tokenizer.
            names.append(declared[0] if isinstance(declared, list) and len(declared) == 1 else declared)
    yield from (name for name in names if name and isinstance(name, str))
