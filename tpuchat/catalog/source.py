"""Locates a model and fetches its small files, so that it can be planned before its weights are downloaded."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tpuchat.catalog import contents, hub, weight_files
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.text import one_line

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", "README.md")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    """Where a model's files are: in a local folder, or in a snapshot of a Hub repo that may lack its weights."""

    name: str
    folder: Path
    commit: str | None = None  # None for a local folder.
    # The size of every file in the repo, or in its subfolder, if the Hub answered.
    remote_sizes: dict[str, int] = field(default_factory=dict)
    unreachable: str = ""  # Why the Hub could not be reached, if the cache was used instead.
    gguf: str | None = None  # The file's name, if the model is a single GGUF file.
    subfolder: str = ""  # Where `folder` is within the Hub repo.
    as_adapter: bool = False  # Whether this stands for the folder's adapter, even if a full model lies beside it.

    @property
    def repo(self) -> str:
        return self.name.removesuffix(f"/{self.gguf or self.subfolder}")

    def path_in_repo(self, name: str) -> str:
        return str(Path(self.subfolder, name))

    @property
    def is_adapter(self) -> bool:
        if self.gguf or not self.has(ADAPTER_CONFIG):
            return False
        return self.as_adapter or not (self.has("config.json") and weight_files.of_model(self))

    @property
    def has_headers(self) -> bool:
        """Whether the tensors' names and shapes can be read without loading the weights."""
        names = weight_files.chosen(self)
        return bool(names) and names[0].endswith((".safetensors", ".gguf")) and not weight_files.are_by_rank(names)

    def weight_files(self) -> list[str]:
        """Return the files of the checkpoint that will be loaded. Repos often hold other formats too."""
        if names := weight_files.chosen(self):
            return names
        raise contents.refusal_without_weights(self)

    def size(self, name: str) -> int:
        path = self.folder / name
        return path.stat().st_size if path.is_file() else self.remote_sizes.get(name, 0)

    def has(self, name: str) -> bool:
        """Return whether the model has this file, locally or on the Hub."""
        return name in self.remote_sizes or (self.folder / name).is_file()

    def files(self, depth: int = 1) -> set[str]:
        """Return the model's files, locally or on the Hub. A depth of 1 leaves out those in subfolders."""
        paths = (path for level in range(depth) for path in self.folder.glob("*/" * level + "*"))
        local = {str(path.relative_to(self.folder)) for path in paths if os.path.isfile(path)}
        return local | {name for name in self.remote_sizes if name.count("/") < depth}

    def text(self, name: str) -> str:
        """Return the text of a small file, or "" if the model lacks it."""
        path = self.folder / name
        self.refuse_lfs_pointer(name)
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

    def refuse_lfs_pointer(self, name: str) -> None:
        if self._is_lfs_pointer(name):
            cause = f"{name} of {self.name} is a Git LFS pointer, not the file itself."
            raise BadInput(cause, "Run `git lfs pull` there.")

    def _is_lfs_pointer(self, name: str) -> bool:
        try:
            with (self.folder / name).open("rb") as file:
                return file.read(len(_LFS_POINTER)) == _LFS_POINTER
        except OSError:  # Whoever reads the file reports this.
            return False

    def repair_hint(self, name: str) -> str:
        """Return advice for the user on how to repair a damaged file."""
        if self.commit:
            return f"Fetch it again: hf download {self.repo} {self.path_in_repo(name)} --force-download"
        # The caller may not know which file failed: a tokenizer, for one, reads several.
        related = (other for other in sorted(self.files()) if Path(other).stem == Path(name).stem)
        if pointer := next(filter(self._is_lfs_pointer, related), None):
            return f"{pointer} is a Git LFS pointer. Run `git lfs pull` in {self.folder}."
        if name.endswith((".safetensors", ".bin", ".gguf")):
            return f"If {self.folder / name} is still being written, wait for that. Otherwise save or copy it again."
        return f"Correct {self.folder / name}, or copy it again."


def locate(model: str, revision: str | None = None, with_code: bool = False) -> Source:
    """Find a model by its absolute path or Hub id. A GGUF file's name may follow either, and a subfolder the id.

    For a Hub model, this downloads the config and tokenizer files, and with `with_code` also the Python files.
    """
    is_gguf = model.endswith(".gguf") and not Path(model).is_dir()
    if Path(model).is_absolute():
        gguf = Path(model).name if is_gguf else None
        source = _in_folder(Path(model).parent if is_gguf else Path(model))
    else:
        parts = model.split("/")
        repo, rest = "/".join(parts[:2]), "/".join(parts[2:])  # A Hub id has two parts, and the rest is a path in it.
        gguf, subfolder = (rest or None, "") if is_gguf else (None, rest)
        try:
            source = _on_hub(repo, subfolder, revision, with_code)
        except hub.Unreachable as error:
            source = _in_cache(repo, subfolder, revision, gguf, error)
    if gguf or not (source.has("config.json") or source.is_adapter):
        return _as_gguf(source, gguf)
    source.table("config.json")  # Raises now if the config is not valid JSON.
    return source


def _as_gguf(source: Source, name: str | None) -> Source:
    """Narrow a source to the GGUF file `name`, or to its only GGUF file."""
    files = sorted(file for file in {*source.remote_sizes, *source.files()} if file.endswith(".gguf"))
    choices = f"Name one of its files, such as {source.name}/{files[0]}." if files else ""
    if name and not source.has(name):
        raise BadInput(f"{source.name} has no file {name}.", choices or "Check the name.")
    if not name and len(files) > 1:
        raise BadInput(f"{source.name} holds {len(files)} GGUF files: {one_line(', '.join(files), 300)}.", choices)
    if not name and not files:
        raise contents.refusal_without_config(source)
    if source.subfolder:  # A GGUF file is named by its whole path in the repo.
        return locate(f"{source.name}/{files[0]}", source.commit)
    name = name or files[0]
    return replace(source, name=f"{source.name}/{name}", gguf=name)


def _in_folder(folder: Path) -> Source:
    if not folder.is_dir():
        fix = "Give the folder that save_pretrained wrote, or a Hub id in the form org/name."
        if folder.name.startswith("checkpoint-") and (saved := sorted(folder.parent.glob("checkpoint-*"))):
            fix = f"That run has {one_line(', '.join(path.name for path in saved), 300)}."
        raise BadInput(f"{folder} is not a folder." if folder.exists() else f"There is no folder {folder}.", fix)
    return Source(str(folder), folder)


def _on_hub(repo: str, subfolder: str, revision: str | None, with_code: bool) -> Source:
    from huggingface_hub import HfApi, snapshot_download

    name, prefix = (f"{repo}/{subfolder}", f"{subfolder}/") if subfolder else (repo, "")
    suffixes = (*_SMALL_SUFFIXES, ".py") if with_code else _SMALL_SUFFIXES
    folders = ("", "additional_chat_templates", *(["custom_generate"] if with_code else []))
    with hub.translate_errors(name):
        info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=hub.TIMEOUT_SECONDS)
        files = (file for file in info.siblings or [] if file.rfilename.startswith(prefix))
        sizes = {file.rfilename.removeprefix(prefix): file.size or 0 for file in files}
        if subfolder and not sizes:
            raise BadInput(f"{repo} has no folder {subfolder}.", "Check the name.")
        small = [prefix + file for file in sizes if file.endswith(suffixes) and file.rpartition("/")[0] in folders]
        snapshot = Path(snapshot_download(repo, revision=revision, allow_patterns=small))
        (snapshot / subfolder).mkdir(parents=True, exist_ok=True)  # A repo of GGUF files may have no small files.
    return Source(name, snapshot / subfolder, snapshot.name, sizes, subfolder=subfolder)


def _in_cache(repo: str, subfolder: str, revision: str | None, gguf: str | None, why: hub.Unreachable) -> Source:
    from huggingface_hub import try_to_load_from_cache

    name = f"{repo}/{subfolder}" if subfolder else repo
    for marker in [Path(gguf)] if gguf else [Path(subfolder, "config.json"), Path(subfolder, ADAPTER_CONFIG)]:
        if isinstance(cached := try_to_load_from_cache(repo, str(marker), revision=revision), str):
            snapshot = Path(cached).parents[len(marker.parts) - 1]
            return Source(name, snapshot / subfolder, snapshot.name, unreachable=why.problem.cause, subfolder=subfolder)
    raise hub.Unreachable(f"{name} is not in the local cache. {why.problem.cause}", why.problem.fix)
