"""Where a model's files are, and what is in the small ones."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpuchat.catalog import contents, gcs, weight_files
from tpuchat.catalog.cached_repo import WEIGHT_SUFFIXES
from tpuchat.catalog.remote import Remote
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.errors import BadInput
from tpuchat.files import read_text
from tpuchat.protocol.records import Problem

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    """Where a model's files are: in a local folder, or in a snapshot of a Hub repo or a bucket, weights or not."""

    name: str
    folder: Path
    commit: str | None = None  # None for a local folder.
    # Every file in the repo, or in its subfolder, if the Hub or the bucket answered.
    remote_files: frozenset[str] = frozenset()
    fallback_reason: Problem | None = None  # Why the latest version could not be had, if a cached one stands in.
    gguf: str | None = None  # The file's name, if the model is a single GGUF file.
    subfolder: str = ""  # Where `folder` is within the Hub repo.
    as_adapter: bool = False  # Whether this stands for the folder's adapter, even if a full model lies beside it.
    remote: Remote | None = field(default=None, compare=False)  # Where to fetch the files in `remote_files`.

    @property
    def repo(self) -> str:
        return self.name.removesuffix(f"/{self.gguf}" if self.gguf else "").removesuffix(f"/{self.subfolder}")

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

    @property
    def cached_notice(self) -> str:
        """The notice that a cached copy stands in for the latest version, or "" if none does."""
        if not self.fallback_reason:
            return ""
        return f"Using the cached copy of {self.name}, revision {str(self.commit)[:7]}. {self.fallback_reason.cause}"

    @property
    def is_whole(self) -> bool:
        """Whether all of the weights are on this host."""
        try:
            return all((self.folder / name).is_file() for name in self.weight_files())
        except (BadInput, OSError):
            return False

    def weight_files(self) -> list[str]:
        """Return the files of the checkpoint that will be loaded. Repos often hold other formats too."""
        if names := weight_files.chosen(self):
            return names
        raise contents.refusal_without_weights(self)

    def size(self, name: str) -> int:
        if (path := self.folder / name).is_file():
            return path.stat().st_size
        return self.remote.size(self.path_in_repo(name)) if self.remote and name in self.remote_files else 0

    def has(self, name: str) -> bool:
        """Return whether the model has this file, locally or remotely."""
        return name in self.remote_files or (self.folder / name).is_file()

    def files(self, depth: int = 1) -> set[str]:
        """Return the model's files, locally or remotely. A depth of 1 leaves out those in subfolders."""
        paths = (path for level in range(depth) for path in self.folder.glob("*/" * level + "*"))
        local = {str(path.relative_to(self.folder)) for path in paths if os.path.isfile(path)}
        return local | {name for name in self.remote_files if name.count("/") < depth}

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
        if gcs.is_url(self.name):
            return f"Upload {self.repo}/{name} again. If it is sound there, run: tpuchat models delete {self.name}"
        if self.commit:
            return f"Fetch it again: hf download {self.repo} {self.path_in_repo(name)} --force-download"
        # The caller may not know which file failed: a tokenizer, for one, reads several.
        related = (other for other in sorted(self.files()) if Path(other).stem == Path(name).stem)
        if pointer := next(filter(self._is_lfs_pointer, related), None):
            return f"{pointer} is a Git LFS pointer. Run `git lfs pull` in {self.folder}."
        if name.endswith(WEIGHT_SUFFIXES):
            return f"If {self.folder / name} is still being written, wait for that. Otherwise save or copy it again."
        return f"Correct {self.folder / name}, or copy it again."
