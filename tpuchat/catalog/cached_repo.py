"""One repo's folder in the layout of the Hub's cache, which the copies of buckets use too.

`blobs/` holds each file's content once, `snapshots/COMMIT/` links names to blobs, and `refs/BRANCH` names a commit.
"""

import errno
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tpuchat.errors import Failure

MAIN = "main"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and bool(_COMMIT.fullmatch(revision))


@dataclass(frozen=True)
class CachedRepo:
    path: Path
    variable: str  # The environment variable that moves this cache.

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    def snapshot(self, commit: str) -> Path:
        return self.path / "snapshots" / commit

    def refs(self) -> dict[str, str]:
        """Return the commit of each branch and tag that has been downloaded."""
        folder, commits = self.path / "refs", {}
        for parent, _, names in os.walk(folder):
            for file in (Path(parent, name) for name in names):
                with suppress(OSError, UnicodeError):
                    if is_commit(commit := file.read_text().strip()):
                        commits[str(file.relative_to(folder))] = commit
        return commits

    def point(self, revision: str, commit: str) -> None:
        """Record the commit of a branch or tag, unless the cache cannot be written."""
        ref, temporary = self.path / "refs" / revision, self.path / f"ref.{uuid.uuid4().hex}.tmp"
        is_a_name = not (is_commit(revision) or revision.startswith("/") or ".." in revision)
        if is_a_name and self.refs().get(revision) != commit:
            with suppress(OSError):
                try:
                    ref.parent.mkdir(parents=True, exist_ok=True)
                    temporary.write_text(commit)
                    temporary.replace(ref)
                finally:
                    temporary.unlink(missing_ok=True)

    def snapshots_for(self, revision: str) -> list[Path]:
        """Return the snapshots that may stand for a revision, best first.

        Any program that fetches one file of a new commit moves `main` to a snapshot without weights. So `main` may also
        be an earlier commit, which is one that no branch or tag names any more.
        """
        refs = self.refs()
        commit = revision if is_commit(revision) else refs.get(revision)
        snapshots = [self.snapshot(commit)] if commit and os.path.isdir(self.snapshot(commit)) else []
        if revision == MAIN:
            with suppress(OSError):
                unnamed = (path for path in self.path.glob("snapshots/*/") if path.name not in refs.values())
                snapshots += sorted(unnamed, key=os.path.getmtime, reverse=True)
        return snapshots

    def has_weights(self, revision: str) -> bool:
        """Whether the snapshot that a branch or tag names has any weight file."""
        commit = self.refs().get(revision)
        files = (name for _, _, names in os.walk(self.snapshot(commit)) for name in names) if commit else ()
        return any(name.endswith(WEIGHT_SUFFIXES) for name in files)

    @property
    def space_fix(self) -> str:
        return f"Free some space, or set {self.variable} to a folder on a larger disk."

    def write_failure(self, error: OSError) -> Failure:
        elsewhere = f"Check its permissions, or set {self.variable} to a folder that you can write to."
        fix = self.space_fix if error.errno in _DISK_IS_FULL else elsewhere
        return Failure(f"Cannot write to {self.path}: {error.strerror}.", fix)
