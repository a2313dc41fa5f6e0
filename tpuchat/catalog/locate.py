"""Locates a model and fetches its small files, so that it can be planned before its weights are downloaded.

A model that is whole in the cache always loads. It stands in whenever a newer version cannot be fetched.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tpuchat.catalog import bucket_folder, contents, download, gcs, hub
from tpuchat.catalog.cached_repo import MAIN, CachedRepo
from tpuchat.catalog.hub_commit import HubCommit
from tpuchat.catalog.remote import Remote, Unreachable
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, Failure
from tpuchat.text import one_line

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", "README.md")


class _Address(NamedTuple):
    root: str  # A Hub id, or the URL of a folder in a bucket.
    subfolder: str
    gguf: str | None
    cache: CachedRepo

    def source(self, snapshot: Path, remote: Remote | None = None) -> Source:
        prefix = f"{self.subfolder}/" if self.subfolder else ""
        listed = remote.sizes if remote else {}
        files = frozenset(path.removeprefix(prefix) for path in listed if path.startswith(prefix))
        name = f"{self.root}/{self.subfolder}" if self.subfolder else self.root
        return Source(name, snapshot / self.subfolder, snapshot.name, files, subfolder=self.subfolder, remote=remote)


def locate(
    model: str,
    revision: str | None = None,
    with_code: bool = False,
    *,
    as_adapter: bool = False,
    on_update: download.OnProgress | None = None,
    check_update: Callable[[Source], None] = lambda _: None,
) -> Source:
    """Find a model by its absolute path, Hub id or gs:// URL.

    The name may end in a GGUF file, and a Hub id may end in a subfolder. For a remote model, this downloads the config
    and tokenizer files, and with `with_code` also the Python files.

    If a cached model has a newer version, `check_update` may refuse that by raising Failure. If `on_update` is given,
    the changed weights are then downloaded too. After a failure of either, the cached copy is returned.
    """
    if Path(model).is_absolute():
        path = Path(model)
        is_gguf = model.endswith(".gguf") and not path.is_dir()
        source = replace(_in_folder(path.parent if is_gguf else path), as_adapter=as_adapter)
        return _as_model(source, path.name if is_gguf else None)
    address, revision = _parse(model), revision or MAIN

    def as_model(source: Source) -> Source:
        return _as_model(replace(source, as_adapter=as_adapter), address.gguf)

    copies = list(_cached_copies(address, revision, as_model))
    whole = next((copy for copy in copies if copy.is_whole), None)
    try:
        source = as_model(_latest(address, revision, with_code, retries=whole is None))
        if whole and whole.commit != source.commit:
            check_update(source)
            _update(source, on_update)
    except Failure as failure:
        # A partial copy is enough for `plan`. Use it if the server was unreachable, but not if it refused the name.
        partial = copies[0] if copies and isinstance(failure, Unreachable) else None
        return _fall_back_to_cache(whole or partial, failure, model, address)
    return source


def locate_files(name: str, with_code: bool, is_enough: Callable[[Source], bool]) -> Source:
    """Fetch the small files of a Hub repo or a bucket's folder, which need not be a model.

    If that fails, return a cached copy for which `is_enough` holds.
    """
    address = _parse(name)
    copy = next(filter(is_enough, _cached_copies(address, MAIN, lambda source: source)), None)
    try:
        return _latest(address, MAIN, with_code, retries=copy is None)
    except Failure as failure:
        return _fall_back_to_cache(copy, failure, name, address)


def _parse(model: str) -> _Address:
    is_gguf = model.endswith(".gguf")
    if gcs.is_url(model):
        gcs.require_valid(model)
        folder, _, file = model.rpartition("/")
        root, gguf = (folder, file) if is_gguf and gcs.is_url(folder) else (model, None)
        return _Address(root, "", gguf, bucket_folder.cache_of(root))
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    parts = model.split("/")
    repo, rest = "/".join(parts[:2]), "/".join(parts[2:])  # A Hub id has two parts, and the rest is a path in it.
    try:
        validate_repo_id(repo)
        if ".." in parts or "" in parts:
            raise HFValidationError(model)
    except HFValidationError as error:
        fix = "Give a Hub id such as Qwen/Qwen3-0.6B, the path of a model's folder, or gs://BUCKET/PATH."
        raise BadInput(f"{model!r} is neither a folder nor a Hub id.", fix) from error
    gguf, subfolder = (rest or None, "") if is_gguf else (None, rest)
    return _Address(repo, subfolder, gguf, hub.cache_of(repo))


def _latest(address: _Address, revision: str, with_code: bool, retries: bool) -> Source:
    """Ask what the revision holds now, and fetch its small files."""
    root = address.root
    remote = bucket_folder.BucketFolder(root, revision) if gcs.is_url(root) else HubCommit(root, revision, retries)
    source = address.source(remote.snapshot, remote)
    if address.subfolder and not source.remote_files:
        raise BadInput(f"{root} has no folder {address.subfolder}.", "Check the name.")
    suffixes = (*_SMALL_SUFFIXES, ".py") if with_code else _SMALL_SUFFIXES
    folders = ("", "additional_chat_templates", *(["custom_generate"] if with_code else []))
    small = (name for name in source.remote_files if name.endswith(suffixes) and name.rpartition("/")[0] in folders)
    try:
        source.folder.mkdir(parents=True, exist_ok=True)
        download.fetch_files(remote, filter(remote.wants_before_planning, map(source.path_in_repo, small)))
    except OSError as error:
        raise remote.cache.write_failure(error) from error
    # Offline, every program reads the snapshot that the revision names. It must not lose its weights.
    if not remote.cache.has_weights(remote.revision):
        remote.make_current()
    return source


def _update(source: Source, on_update: download.OnProgress | None) -> None:
    """Give a new commit the weights that it shares with earlier ones, and with `on_update` download the others."""
    assert source.remote
    paths = [source.path_in_repo(name) for name in source.weight_files() if source.has(name)]
    download.link_cached(source.remote, paths)
    if on_update or source.is_whole:
        download.fetch_weights(source, on_update or download.no_progress)


def _cached_copies(address: _Address, revision: str, narrow: Callable[[Source], Source]) -> Iterator[Source]:
    for snapshot in address.cache.snapshots_for(revision):
        with suppress(Failure, OSError):
            yield narrow(address.source(snapshot))


def _fall_back_to_cache(copy: Source | None, failure: Failure, name: str, address: _Address) -> Source:
    """Return the cached copy, with the reason that it is used. If there is none, raise that reason."""
    cause, fix = failure.problem.cause, failure.problem.fix
    if copy:
        return replace(copy, fallback_reason=failure.problem)
    if not isinstance(failure, Unreachable):
        raise failure
    if others := [revision for revision in address.cache.refs().keys() - {MAIN} if address.cache.has_weights(revision)]:
        fix = f"{fix} The cache does have --revision {min(others)}."
    raise Unreachable(f"{name} is not in the local cache. {cause}", fix) from failure


def _as_model(source: Source, gguf: str | None) -> Source:
    if gguf or not (source.has("config.json") or source.is_adapter):
        return _as_gguf(source, gguf)
    source.table("config.json")  # Raises now if the config is not valid JSON.
    return source


def _as_gguf(source: Source, name: str | None) -> Source:
    """Narrow a source to the GGUF file `name`, or to its only GGUF file."""
    files = sorted(file for file in {*source.remote_files, *source.files()} if file.endswith(".gguf"))
    choices = f"Name one of its files, such as {source.name}/{files[0]}." if files else ""
    if name and not source.has(name):
        raise BadInput(f"{source.name} has no file {name}.", choices or "Check the name.")
    if not name and len(files) > 1:
        raise BadInput(f"{source.name} holds {len(files)} GGUF files: {one_line(', '.join(files), 300)}.", choices)
    if not name and not files:
        raise contents.refusal_without_config(source)
    name = name or files[0]
    return replace(source, name=f"{source.name}/{name}", gguf=name)


def _in_folder(folder: Path) -> Source:
    if not folder.is_dir():
        fix = "Give the folder that save_pretrained wrote, or a Hub id in the form org/name."
        if folder.name.startswith("checkpoint-") and (saved := sorted(folder.parent.glob("checkpoint-*"))):
            fix = f"That run has {one_line(', '.join(path.name for path in saved), 300)}."
        raise BadInput(f"{folder} is not a folder." if folder.exists() else f"There is no folder {folder}.", fix)
    return Source(str(folder), folder)
