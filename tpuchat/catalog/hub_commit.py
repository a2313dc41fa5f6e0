"""Fetches the files of one commit of a Hub repo into the Hub's cache."""

import hashlib
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tpuchat.catalog import hub, xet
from tpuchat.catalog.cached_repo import MAIN, is_commit
from tpuchat.catalog.remote import OnFileBytes, Remote, discard_damaged, resuming

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

_SHA256 = re.compile(r"[0-9a-f]{64}")


class HubCommit(Remote):
    def __init__(self, repo: str, revision: str, retries: bool) -> None:
        """Ask the Hub what `revision` holds. Without `retries`, a request for a file's metadata is made only once."""
        from huggingface_hub import HfApi

        with hub.translate_errors(repo):
            asked = None if revision == MAIN else revision
            info = HfApi().model_info(repo, revision=asked, files_metadata=True, timeout=hub.TIMEOUT_SECONDS)
            if not is_commit(info.sha):
                raise ValueError("it names no commit.")
            sizes = {str(file.rfilename): int(file.size or 0) for file in info.siblings or []}
        super().__init__(repo, hub.cache_of(repo), revision, str(info.sha), sizes)
        self._retries = retries
        self._known_metadata: dict[str, HfFileMetadata] = {}

    def size(self, path: str) -> int:
        """Some mirrors leave sizes out of their listings, and then the file itself is asked for its size."""
        with hub.translate_errors(self.name):
            return self.sizes[path] or self._metadata(path).size or 0

    def link_if_cached(self, path: str) -> bool:
        from huggingface_hub import hf_hub_download

        with hub.translate_errors(self.name):
            metadata = self._metadata(path)
            is_cached = self._blob(path).exists()
            if not is_cached and metadata.xet_file_data:  # Another repo may have it, in the store that all share.
                is_cached = hf_hub_download(self.name, path, revision=self.commit, dry_run=True).is_cached
            if is_cached:
                hf_hub_download(self.name, path, revision=self.commit)
            return is_cached

    def bytes_kept(self, path: str) -> int:
        with suppress(OSError):
            return 0 if self._goes_through_xet(path) else self._partial(path).stat().st_size
        return 0

    def fetch(self, path: str, report: OnFileBytes) -> None:
        from huggingface_hub import hf_hub_download

        with hub.translate_errors(self.name):
            if _SHA256.fullmatch(self._blob(path).name):  # Only Git's own small files have another kind of hash.
                self._fetch_blob(path, report)
            hf_hub_download(self.name, path, revision=self.commit, tqdm_class=_progress_bar_class(report))
            if (copy := self.snapshot / path).is_file() and not copy.is_symlink():
                self._blob(path).unlink(missing_ok=True)  # A cache without symlinks would hold the file twice.

    def read_range(self, path: str, start: int, length: int) -> bytes:
        """If a mirror ignores the Range header, this stops reading as soon as the part has arrived."""
        from huggingface_hub import get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers

        with hub.translate_errors(self.name):
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + max(length, 1) - 1}"}
            with get_session().stream(
                "GET", self._url(path), headers=headers, timeout=6 * hub.TIMEOUT_SECONDS
            ) as answer:
                hf_raise_for_status(answer)
                skip = 0 if answer.status_code == 206 else start
                data = bytearray()
                for chunk in answer.iter_bytes():
                    data += chunk
                    if len(data) >= skip + length:
                        break
                return bytes(data[skip : skip + length])

    def remove_orphans(self) -> None:
        """A program that is killed in `hf_hub_download` leaves `ETAG.RANDOM.incomplete`, which nothing reads again."""
        for orphan in self.cache.blobs.glob("*.*.incomplete"):
            with suppress(OSError), self._lock(orphan.name.partition(".")[0], timeout=0.01):
                orphan.unlink()

    def _fetch_blob(self, path: str, report: OnFileBytes) -> None:
        metadata, blob = self._metadata(path), self._blob(path)
        blob.parent.mkdir(exist_ok=True)
        with self._lock(blob.name):
            if blob.exists():  # Another process fetched it while we waited.
                return
            if metadata.xet_file_data and self._goes_through_xet(path):
                self._partial(path).unlink(missing_ok=True)
                xet.download(metadata.xet_file_data, self.size(path), blob, report, f"{path} of {self.name}")
            else:
                self._fetch_resumably(path, report)

    def _fetch_resumably(self, path: str, report: OnFileBytes) -> None:
        """Download over plain HTTP, into a partial file that a cancel keeps. `hf_hub_download` would start again."""
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers

        blob, size = self._blob(path), self._metadata(path).size
        with resuming(self._partial(path), blob) as file:
            if size is not None and file.tell() > size:
                file.truncate(file.seek(0))
            bar, headers = _progress_bar_class(report), build_hf_headers()
            http_get(
                self._url(path), file, resume_size=file.tell(), headers=headers, expected_size=size, tqdm_class=bar
            )
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
                discard_damaged(file, f"{path} of {self.name}")

    def _lock(self, etag: str, timeout: float | None = None) -> AbstractContextManager[object]:
        """Return the lock that huggingface_hub holds while it writes a blob."""
        from huggingface_hub.utils import WeakFileLock

        folder = self.cache.path.parent / ".locks" / self.cache.path.name
        folder.mkdir(parents=True, exist_ok=True)
        return WeakFileLock(folder / f"{etag}.lock", timeout=timeout)

    def _metadata(self, path: str) -> "HfFileMetadata":
        from huggingface_hub import get_hf_file_metadata

        if path not in self._known_metadata:
            metadata = get_hf_file_metadata(self._url(path), timeout=hub.TIMEOUT_SECONDS, retry_on_errors=self._retries)
            if not (metadata.commit_hash and re.fullmatch(r"[\w=+-][\w=+.-]*", metadata.etag or "")):
                raise ValueError(f"it gives no commit or ETag for {path}.")
            self._known_metadata[path] = metadata
        return self._known_metadata[path]

    def _goes_through_xet(self, path: str) -> bool:
        return self._metadata(path).xet_file_data is not None and xet.is_enabled()

    def _url(self, path: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, path, revision=self.commit)

    def _blob(self, path: str) -> Path:
        return self.cache.blobs / str(self._metadata(path).etag)

    def _partial(self, path: str) -> Path:
        return Path(f"{self._blob(path)}.incomplete")


def _progress_bar_class(report: OnFileBytes) -> Any:
    """Return a replacement for the tqdm class that passes the number of bytes written to `report`."""

    class Bar:
        """The part of tqdm's interface that huggingface_hub uses. Xet's count of network bytes is ignored."""

        def __init__(self, *_: object, initial: int = 0, total: int | None = None, **__: object) -> None:
            self.n, self.total = initial, total

        def update(self, byte_count: int = 1) -> None:
            self.n += int(byte_count)
            report(self.n)

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *_: object) -> None:
            pass

        def update_transfer(self, *_: object, **__: object) -> None:
            pass

        close = refresh = set_postfix_str = set_transfer_postfix_str = update_transfer

    return Bar
