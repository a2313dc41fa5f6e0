"""Downloads a model's weights into the Hub's cache, and checks that they are complete."""

import fcntl
import hashlib
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from tpuchat import text
from tpuchat.catalog import hub, tensors
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, Failure

OnProgress = Callable[[int, int], None]  # Takes the bytes done and the total. It may raise to cancel the download.
_FILES_AT_ONCE = 4


def fetch_weights(source: Source, on_progress: OnProgress) -> None:
    """Download any weight files that are missing, and validate the header of each safetensors file."""
    names = source.weight_files()
    if missing := [name for name in names if not (source.folder / name).is_file()]:
        if not all(name in source.remote_sizes for name in missing):
            cause = f"{source.name} lacks {text.plural(len(missing), 'weight file')}, such as {missing[0]}."
            fix = "Run it once online, to finish the download." if source.unreachable else "Copy the whole model."
            raise BadInput(f"{cause} {source.unreachable}".strip(), fix)
        _download(source, missing, on_progress)
    for name in names:
        source.refuse_lfs_pointer(name)
        if name.endswith(".safetensors"):
            tensors.read_header(source, name)


def _download(source: Source, names: list[str], on_progress: OnProgress) -> None:
    from huggingface_hub import hf_hub_download

    total = sum(source.remote_sizes[name] for name in names)
    if total > (free := shutil.disk_usage(source.folder).free):
        cause = f"{source.name} needs {text.size(total)} of disk, and {text.size(free)} is free."
        raise Failure(cause, "Free some space, or set HF_HOME to a larger disk.")
    done = dict.fromkeys(names, 0)
    lock = threading.Lock()

    def fetch(name: str) -> None:
        def report(file_bytes: int) -> None:
            with lock:
                done[name] = file_bytes
                on_progress(sum(done.values()), total)

        report(0)
        with hub.translate_errors(source.name):
            _fetch_resumably(source, name, _progress_bar_class(report))
            path = source.path_in_repo(name)
            hf_hub_download(source.repo, path, revision=source.commit, tqdm_class=_progress_bar_class(report))
        report(source.remote_sizes[name])

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(fetch, names))


def _fetch_resumably(source: Source, name: str, bar: Any) -> None:
    """Download a file's blob into the cache through a partial file, so that a cancelled download can resume.

    huggingface_hub does not keep its own partial file. Files served by Xet are still left to huggingface_hub, because
    Xet is many times faster even though it restarts an interrupted file.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._runtime import is_xet_available

    url = hf_hub_url(source.repo, source.path_in_repo(name), revision=source.commit)
    metadata = get_hf_file_metadata(url)
    is_sha256 = metadata.etag and len(metadata.etag) == 64 and metadata.etag.isalnum()
    if not is_sha256 or (metadata.xet_file_data and is_xet_available()):
        return
    repo_folder = source.folder.parents[1 + len(Path(source.subfolder).parts)]
    blob = repo_folder / "blobs" / str(metadata.etag)
    if blob.exists():
        return
    blob.parent.mkdir(exist_ok=True)
    with Path(f"{blob}.incomplete").open("a+b") as part:
        fcntl.flock(part, fcntl.LOCK_EX)
        if blob.exists():  # Another process fetched it while we waited.
            return
        headers = build_hf_headers()
        http_get(url, part, resume_size=part.seek(0, 2), headers=headers, expected_size=metadata.size, tqdm_class=bar)
        part.seek(0)
        if hashlib.file_digest(part, "sha256").hexdigest() != metadata.etag:
            Path(part.name).unlink()
            raise Failure(f"{name} of {source.name} arrived damaged, and was discarded.", "Try again.")
        Path(part.name).rename(blob)


def _progress_bar_class(report: Callable[[int], None]) -> Any:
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
