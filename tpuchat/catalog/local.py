"""Lists and deletes the models that are already on this host."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tpuchat.catalog import bucket_folder, gcs, hub
from tpuchat.catalog.cached_repo import MAIN, WEIGHT_SUFFIXES, CachedRepo
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, Failure, nearest
from tpuchat.protocol.description import LocalModel

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, HFCacheInfo

_MARKERS = ("config.json", "adapter_config.json")
_LIST_THEM = "`tpuchat models list` lists the local copies."


def find(folders: Iterable[str] = ()) -> list[LocalModel]:
    """List the downloaded models, and those in `folders` and in the working folder, without using the network."""
    repos = _repos_in(_scan_hub_cache())
    cached = [
        model for name, repo in repos.items() for model in _models_in(name, hub.cache_of(name), repo.size_on_disk)
    ]
    cached += (model for url, copy in bucket_folder.cached().items() for model in _models_in(url, copy, _size(copy)))
    candidates = [Path(folder) for folder in folders]
    with suppress(OSError):
        candidates += sorted(Path.cwd().iterdir())
    in_folders = [model for path in dict.fromkeys(candidates) if (model := _model_at(path))]
    return sorted(cached, key=lambda model: model.model.lower()) + in_folders


def deletion_question(model: str) -> str:
    if gcs.is_url(model):
        return f"Delete the local copy of {model}? The bucket stays as it is."
    return f"Delete {model} from the Hub's cache, which other programs share?"


def delete(model: str) -> int:
    """Delete a downloaded model, and return the bytes freed. A user's own folder or bucket is never touched."""
    if Path(model).is_absolute():
        raise BadInput(f"{model} is your own, and may be the only copy.", "Remove it yourself if you are sure.")
    try:
        return _delete_copy_of_bucket(model) if gcs.is_url(model) else _delete_from_hub_cache(model)
    except OSError as error:
        raise Failure(f"Cannot delete {model}: {error.strerror}.", "Check the permissions of the cache.") from error


def _delete_from_hub_cache(model: str) -> int:
    scan = _scan_hub_cache()
    repos, name = _repos_in(scan), "/".join(model.split("/")[:2])
    repo = repos.get(name)
    links = _links_to_gguf(model, name, hub.cache_of(name)) if repo else []
    if not (scan and repo and (links or name == model)):
        raise BadInput(f"{model} is not in the Hub's cache.", nearest(model, repos, _LIST_THEM))
    if links:  # The library keeps a blob to which any other file, snapshot or repo still links.
        files = (file for revision in repo.revisions for file in revision.files if file.file_path in links)
        deletion, partial_bytes = scan.delete_files(*files), 0
    else:  # A fork has the same commits, so the library must see only this repo.
        commits = (revision.commit_hash for revision in repo.revisions)
        deletion = replace(scan, repos=frozenset([repo])).delete_revisions(*commits)
        partial_bytes = sum(
            one.size_on_disk for one in scan.incomplete_files if repo.repo_path in one.file_path.parents
        )
    deletion.execute()
    if not links and repo.repo_path.exists():  # The library only logs what it cannot remove.
        raise Failure(f"Cannot delete all of {repo.repo_path}.", "Check its permissions.")
    return deletion.expected_freed_size + partial_bytes


def _delete_copy_of_bucket(model: str) -> int:
    copies = bucket_folder.cached()
    url = model if model in copies else model.rpartition("/")[0]
    copy = copies.get(url)
    links = _links_to_gguf(model, url, copy) if copy else []
    if not (copy and (links or url == model)):
        raise BadInput(f"{model} has no local copy.", nearest(model, copies, _LIST_THEM))
    before = _size(copy)
    if not links:
        shutil.rmtree(copy.path)
        return before
    blobs = {link.resolve() for link in links}
    for link in links:
        link.unlink()
    for blob in blobs - {link.resolve() for link in copy.path.glob("snapshots/**/*")}:
        blob.unlink()
    return before - _size(copy)


def _links_to_gguf(model: str, repo: str, cache: CachedRepo) -> list[Path]:
    """Return a GGUF file as it is listed, and in the earlier commits of `main`. Other branches and tags keep theirs."""
    file = model.removeprefix(f"{repo}/")
    listed = [Path(one.path) for one in _models_in(repo, cache, 0) if one.model == model != repo]
    earlier = (snapshot / file for snapshot in cache.snapshots_for(MAIN))
    return list({*listed, *filter(os.path.isfile, earlier)}) if listed else []


def _scan_hub_cache() -> "HFCacheInfo | None":
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except CacheNotFound:
        return None
    except (OSError, ValueError) as error:
        cause = (
            f"Cannot read the Hub's cache in {constants.HF_HUB_CACHE}: {getattr(error, 'strerror', 'It is a file')}."
        )
        raise Failure(cause, "Check its permissions, or set HF_HUB_CACHE to another folder.") from error


def _repos_in(scan: "HFCacheInfo | None") -> "dict[str, CachedRepoInfo]":
    return {repo.repo_id: repo for repo in (scan.repos if scan else ()) if repo.repo_type == "model" and repo.revisions}


def _models_in(name: str, cache: CachedRepo, size: int) -> Iterator[LocalModel]:
    """Yield a repo's model and its GGUF files, each from the snapshot that would load offline."""
    snapshots = [*cache.snapshots_for(MAIN), *map(cache.snapshot, cache.refs().values())]
    with_config = [folder for folder in snapshots if any((folder / marker).is_file() for marker in _MARKERS)]
    if with_config and _has_begun_weights(cache):
        whole = next(filter(_weight_bytes, with_config), None)
        yield LocalModel(name, str(whole or with_config[0]), size, whole is not None)
    files = {file.relative_to(folder): file for folder in reversed(snapshots) for file in folder.rglob("*.gguf")}
    for path, file in sorted(files.items()):
        if file.is_file():
            yield LocalModel(f"{name}/{path}", str(file), file.stat().st_size, True)


def _has_begun_weights(cache: CachedRepo) -> bool:
    """Return whether any weights were fetched. A model that was refused or inspected leaves only small files."""
    files = cache.path.glob("snapshots/**/*")
    return any(cache.blobs.glob("*.incomplete")) or any(file.name.endswith(WEIGHT_SUFFIXES) for file in files)


def _size(cache: CachedRepo) -> int:
    size = 0
    for blob in cache.blobs.glob("*"):
        with suppress(OSError):  # A download may have just renamed it.
            size += blob.stat().st_size
    return size


def _model_at(path: Path) -> LocalModel | None:
    with suppress(OSError):
        if path.suffix == ".gguf" and path.is_file():
            return LocalModel(str(path), str(path), path.stat().st_size, True)
        if any((path / name).is_file() for name in _MARKERS):
            size = _weight_bytes(path)
            return LocalModel(str(path), str(path), size, bool(size))
    return None


def _weight_bytes(folder: Path) -> int:
    """Return the total size of the weight files, or zero if any is missing."""
    source = Source(str(folder), folder)
    try:
        sizes = [source.size(name) for name in source.weight_files()]
    except Failure:
        return 0
    return sum(sizes) if all(sizes) else 0
