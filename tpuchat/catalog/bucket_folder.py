"""Fetches the files of a folder in a Cloud Storage bucket into a local copy."""

import base64
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tpuchat import paths
from tpuchat.catalog import fingerprints, gcs
from tpuchat.catalog.cached_repo import MAIN, CachedRepo, is_commit
from tpuchat.catalog.remote import OnFileBytes, Remote, discard_damaged, resuming
from tpuchat.errors import BadInput

PIECE_BYTES = 32 * 1024**2
_URL_FILE = "url"


def cache_of(url: str) -> CachedRepo:
    """Return the place of a folder's local copy. It is named by a hash, so that no URL can lead out of the cache."""
    variable = "TPUCHAT_HOME" if os.environ.get("TPUCHAT_HOME") else "XDG_CACHE_HOME"
    return CachedRepo(paths.bucket_cache_folder() / _digest(url), variable)


def cached() -> dict[str, CachedRepo]:
    """Return the local copies by their URLs."""
    urls = []
    for file in sorted(paths.bucket_cache_folder().glob(f"*/{_URL_FILE}")):
        with suppress(OSError, UnicodeError):
            urls.append(file.read_text(encoding="utf-8"))
    return {url: cache_of(url) for url in urls if gcs.is_url(url)}


class BucketFolder(Remote):
    """A folder as it was listed just now. A bucket has no commits, so a hash of the model's files stands for one."""

    def __init__(self, url: str, revision: str) -> None:
        if revision != MAIN and not is_commit(revision):
            raise BadInput(f"{url} is in a bucket, which has no revisions.", "Leave out --revision.")
        self._objects = gcs.list_folder(url)
        commit = _digest([(path, self._content_id(path)) for path in sorted(self._objects) if _is_of_the_model(path)])
        if revision not in (MAIN, commit):
            cause = f"The files in {url} are not those of revision {revision[:7]}, and may have just changed."
            raise BadInput(cause, "Load it again, without --revision.")
        sizes = {path: entry["size"] for path, entry in self._objects.items()}
        super().__init__(url, cache_of(url), MAIN, commit, sizes)
        with self._writing():
            self._prepare_snapshot()

    def wants_before_planning(self, path: str) -> bool:
        """Unlike a Hub repo, a trainer's folder often holds logs and data sets in JSON."""
        return _is_of_the_model(path)

    def link_if_cached(self, path: str) -> bool:
        blob, link = self._blob(path), self.snapshot / path
        if not blob.is_file():
            return False
        with self._writing():
            link.parent.mkdir(parents=True, exist_ok=True)
            temporary = self.cache.path / f"link.{uuid.uuid4().hex}.tmp"
            temporary.symlink_to(os.path.relpath(blob, link.parent))
            temporary.replace(link)
        return True

    def bytes_kept(self, path: str) -> int:
        with suppress(OSError):
            return self._partial(path).stat().st_size
        return 0

    def fetch(self, path: str, report: OnFileBytes) -> None:
        blob = self._blob(path)
        with self._writing(), self._lock(blob):
            if not blob.exists():  # Another process may have fetched it while we waited.
                with resuming(self._partial(path), blob) as file:
                    self._complete(path, file, report)
        self.link_if_cached(path)

    def read_range(self, path: str, start: int, length: int) -> bytes:
        end = min(start + length, self.sizes[path])
        return gcs.read(self.name, self._objects[path], start, end) if start < end else b""

    def remove_orphans(self) -> None:
        """An object that was replaced leaves the partial file of its old content."""
        wanted = {self._partial(path) for path in self._objects}
        for orphan in set(self.cache.blobs.glob("*.incomplete")) - wanted:
            with suppress(OSError), self._lock(orphan, timeout=0.01):
                orphan.unlink()

    def make_current(self) -> None:
        """Also delete the earlier copies, so that a checkpoint which is saved over and over does not fill the disk."""
        previous = self.cache.refs().get(MAIN)
        super().make_current()
        if previous == self.commit or self.cache.refs().get(MAIN) != self.commit:
            return
        for snapshot in set(self.cache.snapshots_for(MAIN)) - {self.snapshot}:
            shutil.rmtree(snapshot, ignore_errors=True)
        for blob in set(self.cache.blobs.glob("*")) - {self._blob(path) for path in self._objects}:
            if not blob.suffix:
                with suppress(OSError):
                    blob.unlink()
        self.remove_orphans()

    def _prepare_snapshot(self) -> None:
        """Link every file whose content is here already, and unlink any that has changed."""
        self.snapshot.mkdir(parents=True, exist_ok=True)
        self.cache.blobs.mkdir(exist_ok=True)
        if not (self.cache.path / _URL_FILE).exists():
            paths.write_atomically(self.cache.path / _URL_FILE, self.name.encode())
        for path in self._objects:
            link = self.snapshot / path
            is_linked = os.path.islink(link)
            is_current = is_linked and Path(os.readlink(link)).name == self._content_id(path)
            if not is_current and not self.link_if_cached(path) and is_linked:
                link.unlink(missing_ok=True)

    def _complete(self, path: str, file: BinaryIO, report: OnFileBytes) -> None:
        """Append what a partial file lacks, and check the whole against the object's checksum."""
        entry, size = self._objects[path], self.sizes[path]
        if entry.get("contentEncoding") == "gzip":  # It arrives expanded, so neither its size nor its checksum holds.
            file.truncate(0)
            file.write(gcs.read(self.name, entry))
            return
        for start in range(file.seek(0, os.SEEK_END), size, PIECE_BYTES):
            report(start)
            file.write(gcs.read(self.name, entry, start, min(start + PIECE_BYTES, size)))
            file.flush()
        if file.tell() != size or ("crc32c" in entry and _crc32c(file) != entry["crc32c"]):
            discard_damaged(file, f"{path} of {self.name}")

    def _content_id(self, path: str) -> str:
        """Return a name for an object's content, which stays the same if equal bytes are uploaded again."""
        entry = self._objects[path]
        # An object that was uploaded in parts has no MD5, and its CRC is too short to tell different files apart.
        fallback = path, entry.get("crc32c") or entry.get("generation") or entry.get("updated")
        return _digest((entry["size"], entry.get("md5Hash") or fallback))

    def _blob(self, path: str) -> Path:
        return self.cache.blobs / self._content_id(path)

    def _partial(self, path: str) -> Path:
        return self._blob(path).with_suffix(".incomplete")

    def _lock(self, blob: Path, timeout: float | None = None) -> AbstractContextManager[object]:
        from huggingface_hub.utils import WeakFileLock

        (self.cache.path / "locks").mkdir(exist_ok=True)
        return WeakFileLock(self.cache.path / "locks" / blob.stem, timeout=timeout)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.cache.write_failure(error) from error


def _is_of_the_model(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if folder:
        return folder in ("additional_chat_templates", "custom_generate")
    return fingerprints.is_model_file(name) or name.endswith(("config.json", "README.md", ".py", ".gguf"))


def _crc32c(file: BinaryIO) -> str:
    from google_crc32c import Checksum

    checksum = Checksum()
    file.seek(0)
    while piece := file.read(1024**2):
        checksum.update(piece)
    return base64.b64encode(checksum.digest()).decode()


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:40]
