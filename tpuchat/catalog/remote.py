"""What a commit on the Hub and a folder in a bucket have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path
from typing import BinaryIO, NoReturn

from tpuchat.catalog.cached_repo import CachedRepo
from tpuchat.errors import Failure

OnFileBytes = Callable[
    [int], None
]  # Takes the bytes of one file that have arrived. It raises if the download is cancelled.


class Unreachable(Failure):
    """The Hub or the bucket gave no usable answer, which is no fault of the name that was asked for."""


class Remote(ABC):
    """One version of a set of remote files, and the snapshot in the cache that they are downloaded into.

    Every method takes a file's whole path in the repo or the bucket's folder.
    """

    def __init__(self, name: str, cache: CachedRepo, revision: str, commit: str, sizes: dict[str, int]) -> None:
        self.name, self.cache, self.revision, self.commit, self.sizes = name, cache, revision, commit, sizes

    @property
    def snapshot(self) -> Path:
        return self.cache.snapshot(self.commit)

    def size(self, path: str) -> int:
        """Return a file's size, which may take a request. `sizes` has 0 where the listing gave none."""
        return self.sizes[path]

    def wants_before_planning(self, path: str) -> bool:
        """Whether to fetch a file that has the suffix of a config or tokenizer file."""
        return True

    @abstractmethod
    def link_if_cached(self, path: str) -> bool:
        """Add a file to the snapshot if the cache already has its content, and return whether it did."""

    @abstractmethod
    def bytes_kept(self, path: str) -> int:
        """Return how much of a file an earlier download left to resume from."""

    @abstractmethod
    def fetch(self, path: str, report: OnFileBytes) -> None:
        """Download a file into the snapshot."""

    @abstractmethod
    def read_range(self, path: str, start: int, length: int) -> bytes:
        """Download part of a file, without caching it."""

    @abstractmethod
    def remove_orphans(self) -> None:
        """Delete the partial files that no download is writing, and none can resume from."""

    def make_current(self) -> None:
        """Make this the snapshot that loads offline."""
        self.cache.point(self.revision, self.commit)


@contextmanager
def resuming(partial: Path, blob: Path) -> Iterator[BufferedRandom]:
    """Open a partial file to append to, and rename it to `blob` if the block succeeds. Otherwise it is kept."""
    try:
        with partial.open("a+b") as file:
            yield file
        partial.replace(blob)
    finally:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()


def discard_damaged(file: BinaryIO, label: str) -> NoReturn:
    file.truncate(0)
    raise Failure(f"{label} arrived damaged, and was discarded.", "Try again.")
