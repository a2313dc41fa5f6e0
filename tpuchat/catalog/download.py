"""Downloads the files of a model that the cache lacks, and checks that its weights are complete."""

import shutil
import threading
from collections.abc import Callable, Iterable

from tpuchat import text
from tpuchat.catalog import tensors
from tpuchat.catalog.remote import Remote
from tpuchat.catalog.source import Source
from tpuchat.catalog.threads import map_in_threads
from tpuchat.errors import BadInput, Failure

OnProgress = Callable[[int, int], None]  # Takes the bytes done and the total. It may raise to cancel the download.
_FILES_AT_ONCE = 4


class _Cancelled(Failure):
    """Ends a transfer for which nobody waits any more."""


def no_progress(done: int, total: int) -> None:
    """Take the progress of a download that is not shown."""


def fetch_weights(source: Source, on_progress: OnProgress = no_progress) -> None:
    """Download any weight files that are missing, and validate the header of each safetensors file."""
    names = source.weight_files()
    if lacking := [name for name in names if not source.has(name)]:
        cause = f"{source.name} lacks {text.plural(len(lacking), 'weight file')}, such as {lacking[0]}."
        if reason := source.fallback_reason:
            raise BadInput(f"{cause} {reason.cause}", reason.fix)
        raise BadInput(cause, "If it is still being written, wait for that. Otherwise copy the whole model.")
    if source.remote:
        fetch_files(source.remote, map(source.path_in_repo, names), on_progress)
    for name in names:
        source.refuse_lfs_pointer(name)
        if name.endswith(".safetensors"):
            tensors.read_header(source, name)
    if source.remote:
        source.remote.make_current()


def link_cached(remote: Remote, paths: Iterable[str]) -> list[str]:
    """Add to the snapshot those files whose content the cache already has. Return the others."""
    absent = [path for path in paths if not (remote.snapshot / path).is_file()]
    are_linked = map_in_threads(remote.link_if_cached, absent)
    return [path for path, is_linked in zip(absent, are_linked, strict=True) if not is_linked]


def fetch_files(remote: Remote, paths: Iterable[str], on_progress: OnProgress = no_progress) -> None:
    """Complete the snapshot with these files. `on_progress` is called in this thread, and only if any is downloaded."""
    if not (missing := link_cached(remote, paths)):
        return
    remote.remove_orphans()
    done = {path: remote.bytes_kept(path) for path in missing}
    total = sum(map(remote.size, missing))
    if (needed := total - sum(done.values())) > (free := shutil.disk_usage(remote.snapshot).free):
        cause = f"{remote.name} needs {text.size(needed)} of disk, and {text.size(free)} is free."
        raise Failure(cause, remote.cache.space_fix)
    stop, shown = threading.Event(), None

    def fetch(path: str) -> None:
        def report(file_bytes: int) -> None:
            if stop.is_set():
                raise _Cancelled("The download was cancelled.")
            done[path] = file_bytes

        remote.fetch(path, report)
        done[path] = remote.size(path)

    def show() -> None:
        nonlocal shown
        if (arrived := sum(done.values())) != shown:
            shown = arrived
            on_progress(arrived, total)

    show()
    map_in_threads(fetch, missing, _FILES_AT_ONCE, while_waiting=show, stop=stop)
    show()
