"""Downloads one file through Xet, so that a cancel stops it at once and even a kill leaves nothing behind.

`hf_hub_download` cannot be cancelled from another thread, and a killed process leaves its temporary file for good.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpuchat import paths
from tpuchat.catalog.hub import LOG_IN
from tpuchat.catalog.remote import OnFileBytes, Unreachable
from tpuchat.catalog.threads import map_in_threads
from tpuchat.errors import Failure, summarize

if TYPE_CHECKING:
    from huggingface_hub.utils import XetFileData

_WITHOUT_XET = "set HF_HUB_DISABLE_XET=1 to download over plain HTTP"


def is_enabled() -> bool:
    from huggingface_hub import constants
    from huggingface_hub.utils import is_package_available

    return not constants.HF_HUB_DISABLE_XET and bool(is_package_available("hf_xet"))


def download(file: "XetFileData", size: int, blob: Path, report: OnFileBytes, label: str) -> None:
    """Write the file to `blob`, which appears only once it is whole. `label` names the file in errors."""
    with _file_that_becomes(blob) as path:
        try:
            _transfer(file, size, path, report)
        except (RuntimeError, OSError, ValueError) as error:
            raise _explain(error, label) from error
        if path.stat().st_size != size:
            raise Failure(f"{label} arrived damaged, and was discarded.", f"Try again, or {_WITHOUT_XET}.")


def _transfer(file: "XetFileData", size: int, path: Path, report: OnFileBytes) -> None:
    session = _session()  # It must come before any other import of hf_xet.
    from hf_xet import XetFileInfo
    from huggingface_hub.utils import build_hf_headers

    # The Hub's token goes only to the Hub, which answers with a short-lived one for the storage.
    group = session.new_file_download_group(
        token_refresh_url=file.refresh_route, token_refresh_headers=build_hf_headers()
    )

    def report_or_abort() -> None:
        progress = group.progress()  # Bytes are written in large steps, well after they have arrived.
        try:
            report(min(max(progress.total_bytes_completed, progress.total_transfer_bytes_completed), size))
        except Failure:
            group.abort()
            raise

    group.start_download_file(XetFileInfo(file.file_hash, size), str(path))
    map_in_threads(lambda one: one.wait_to_finish(), [group], while_waiting=report_or_abort)


@cache
def _session() -> Any:
    from huggingface_hub import constants

    if not _is_writable(Path(constants.HF_XET_CACHE)):  # hf_xet would fail, and print its log to stdout.
        os.environ["HF_XET_CACHE"] = str(paths.run_folder() / "xet")
    # By default hf_xet waits for up to six minutes before each retry, during which a download seems to hang.
    os.environ.setdefault("HF_XET_CLIENT_RETRY_MAX_DURATION", "8s")
    from hf_xet import XetConfig, XetSession

    return XetSession(config=XetConfig().with_config("telemetry.enabled", False))


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)


@contextmanager
def _file_that_becomes(blob: Path) -> Iterator[Path]:
    """Yield the path of an empty file, which is given the name `blob` if the block succeeds.

    Until then it has no name, so the kernel frees it however this process ends. Where the file system cannot do that,
    it is named like huggingface_hub's own temporary files, which the next download removes.
    """
    try:
        descriptor = os.open(blob.parent, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o666)
    except OSError:
        named = blob.with_name(f"{blob.name}.{os.getpid()}.incomplete")
        try:
            named.touch()
            yield named
            named.replace(blob)
        finally:
            named.unlink(missing_ok=True)
        return
    try:
        path = Path(f"/proc/self/fd/{descriptor}")
        yield path
        blob.unlink(missing_ok=True)  # It may be a link to a shared blob that is gone.
        os.link(path, blob, src_dir_fd=descriptor)  # Python follows a link in the source only if given a descriptor.
    except BaseException:
        # An aborted transfer may yet open the path, so the number must never come to stand for another file.
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
        raise
    os.close(descriptor)


def _explain(error: Exception, label: str) -> Exception:
    """hf_xet gives the HTTP status, or the system's error number, only in the text of its errors."""
    message = str(error)
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        if os.strerror(number) in message:
            return OSError(number, os.strerror(number))
    if not (found := re.search(r"HTTP status \w+ error \((\d{3})", message)):
        cause = f"Cannot download {label} from the Hub's Xet storage: {summarize(error, 200)}"
        return Unreachable(cause, f"Check the network and any proxy, or {_WITHOUT_XET}.")
    status = int(found[1])
    first = f"If your token has expired, {LOG_IN}." if status in (401, 403) else "Try again in a while."
    cause = f"The Hub's Xet storage answered with HTTP {status} for {label}."
    return Unreachable(cause, f"{first} If it goes on, {_WITHOUT_XET}.")
