"""Locates a model and fetches its small files, so that it can be planned before its weights are downloaded."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tpuchat.catalog import hub
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.text import one_line

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", "README.md")
_CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")  # In the order that transformers prefers.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Source:
    """Where a model's files are: in a local folder, or in a snapshot of a Hub repo that may lack its weights."""

    name: str
    folder: Path
    commit: str | None = None  # None for a local folder.
    # The size of every file in the repo, if the Hub answered.
    remote_sizes: dict[str, int] = field(default_factory=dict)
    unreachable: str = ""  # Why the Hub could not be reached, if the cache was used instead.
    gguf: str | None = None  # The file's name, if the model is a single GGUF file.

    @property
    def repo(self) -> str:
        return self.name.removesuffix(f"/{self.gguf}")

    @property
    def is_adapter(self) -> bool:
        has_checkpoint = any(self.has(name) or self.has(f"{name}.index.json") for name in _CHECKPOINTS)
        return self.has("adapter_config.json") and not has_checkpoint and not self.gguf

    @property
    def has_headers(self) -> bool:
        """Whether the tensors' names and shapes can be read without loading the weights."""
        return bool(self.gguf) or self.has("model.safetensors") or self.has("model.safetensors.index.json")

    def size(self, name: str) -> int:
        path = self.folder / name
        return path.stat().st_size if path.is_file() else self.remote_sizes.get(name, 0)

    def has(self, name: str) -> bool:
        """Return whether the model has this file, locally or on the Hub."""
        return name in self.remote_sizes or (self.folder / name).is_file()

    def text(self, name: str) -> str:
        """Return the text of a small file, or "" if the model lacks it."""
        path = self.folder / name
        return read_text(path, 1024**3) if path.is_file() else ""

    def table(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or an empty dict if the model lacks it."""
        if not self.has(name):
            return {}
        try:
            table = json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{name} of {self.name} is not valid JSON: {error}.", self.repair_hint(name)) from error
        if not isinstance(table, dict):
            raise BadInput(f"{name} of {self.name} is not a JSON object.", self.repair_hint(name))
        if not (self.folder / name).read_bytes().lstrip().startswith(b"{"):
            cause = f"{name} of {self.name} begins with a byte order mark, which transformers cannot read."
            raise BadInput(cause, "Save it as plain UTF-8.")
        return table

    def weight_files(self) -> list[str]:
        """Return the files of the checkpoint that will be loaded. Repos often hold other formats too."""
        if self.gguf:
            return [self.gguf]
        for single in (*_CHECKPOINTS, *_ADAPTER_WEIGHTS):
            if self.has(single):
                return [single]
            if weight_map := self.table(f"{single}.index.json").get("weight_map"):
                names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
                if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
                    raise BadInput(f"{single}.index.json of {self.name} does not list files of its own folder.")
                return names
        if self.unreachable:
            raise BadInput(f"{self.name} is only partly downloaded. {self.unreachable}", "Run it once online.")
        raise BadInput(f"{self.name} has no weights.", "It needs model.safetensors, or shards and their index.")

    def repair_hint(self, name: str) -> str:
        """Return advice for the user on how to repair a damaged file."""
        if self.commit:
            return f"Fetch it again: hf download {self.repo} {name} --force-download"
        if name.endswith((".safetensors", ".bin", ".gguf")):
            return f"If {self.folder / name} is still being written, wait for that. Otherwise save or copy it again."
        return f"Correct {self.folder / name}, or copy it again."


def locate(model: str, revision: str | None = None, with_code: bool = False) -> Source:
    """Find a model by its absolute path or Hub id, either of which may end in the name of a GGUF file.

    For a Hub model, this downloads the config and tokenizer files, and with `with_code` also the Python files.
    """
    location, gguf = model, None
    if model.endswith(".gguf") and not Path(model).is_dir():
        parts = model.split("/")
        split = -1 if Path(model).is_absolute() else 2  # A Hub id has two parts, and the rest is the file's path.
        location, gguf = "/".join(parts[:split]) or "/", "/".join(parts[split:]) or None
    if Path(location).is_absolute():
        source = _in_folder(Path(location))
    else:
        try:
            source = _on_hub(location, revision, with_code)
        except hub.Unreachable as error:
            source = _in_cache(location, revision, gguf, error)
    if gguf or not (source.has("config.json") or source.is_adapter):
        return _as_gguf(source, gguf)
    source.table("config.json")  # Raises now if the config is not valid JSON.
    return source


def _as_gguf(source: Source, name: str | None) -> Source:
    """Narrow a source to the GGUF file `name`, or to its only GGUF file."""
    available = {*source.remote_sizes, *(path.name for path in source.folder.glob("*.gguf"))}
    files = sorted(file for file in available if file.endswith(".gguf"))
    choices = f"Name one of its files, such as {source.name}/{files[0]}." if files else ""
    if name and not source.has(name):
        raise BadInput(f"{source.name} has no file {name}.", choices or "Check the name.")
    if not name and len(files) > 1:
        raise BadInput(f"{source.name} holds {len(files)} GGUF files: {one_line(', '.join(files), 300)}.", choices)
    if not name and not files:
        fix = "Give a model that was saved with transformers' save_pretrained."
        raise BadInput(f"{source.name} has no config.json, so it is not a transformers model.", fix)
    name = name or files[0]
    return replace(source, name=f"{source.name}/{name}", gguf=name)


def _in_folder(folder: Path) -> Source:
    if not folder.is_dir():
        fix = "Give the folder that save_pretrained wrote, or a Hub id in the form org/name."
        raise BadInput(f"{folder} is not a folder." if folder.exists() else f"There is no folder {folder}.", fix)
    return Source(str(folder), folder)


def _on_hub(model: str, revision: str | None, with_code: bool) -> Source:
    from huggingface_hub import HfApi, snapshot_download

    suffixes = (*_SMALL_SUFFIXES, ".py") if with_code else _SMALL_SUFFIXES
    with hub.translate_errors(model):
        info = HfApi().model_info(model, revision=revision, files_metadata=True, timeout=hub.TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        small = [
            name
            for name in sizes
            if name.endswith(suffixes) and ("/" not in name or name.startswith("additional_chat_templates/"))
        ]
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=small))
        folder.mkdir(parents=True, exist_ok=True)  # A repo of GGUF files may have no small files to download.
    return Source(model, folder, folder.name, sizes)


def _in_cache(model: str, revision: str | None, gguf: str | None, why: hub.Unreachable) -> Source:
    from huggingface_hub import try_to_load_from_cache

    names = [gguf] if gguf else ["config.json", "adapter_config.json"]
    found = (try_to_load_from_cache(model, name, revision=revision) for name in names)
    config = next((path for path in found if isinstance(path, str)), None)
    if config is None:
        raise hub.Unreachable(f"{model} is not in the local cache. {why.problem.cause}", why.problem.fix)
    folder = Path(config).parents[(gguf or "").count("/")]
    return Source(model, folder, folder.name, unreachable=why.problem.cause)
