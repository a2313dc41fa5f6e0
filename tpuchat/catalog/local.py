"""Lists and deletes the models that are already on this host."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, Failure, nearest
from tpuchat.protocol.description import LocalModel

_MARKERS = ("config.json", "adapter_config.json")


def find(folders: Iterable[str] = ()) -> list[LocalModel]:
    """List the models in the Hub's cache, in `folders` and in the working folder, without using the network."""
    cached = [model for repo in _cached_repos() for model in _models_in_repo(repo)]
    candidates = [Path(folder) for folder in folders]
    with suppress(OSError):
        candidates += sorted(Path.cwd().iterdir())
    in_folders = [model for path in dict.fromkeys(candidates) if (model := _model_at(path))]
    return sorted(cached, key=lambda model: model.model.lower()) + in_folders


def delete(model: str) -> int:
    """Delete a model from the Hub's cache, and return the bytes freed. A user's own folder is never deleted."""
    from huggingface_hub import constants, scan_cache_dir

    if Path(model).is_absolute():
        raise BadInput(f"{model} is your own, and may be the only copy.", "Remove it yourself if you are sure.")
    repos = {repo.repo_id: repo for repo in _cached_repos()}
    cached = (entry for repo in repos.values() for entry in _models_in_repo(repo))
    if model.endswith(".gguf") and (gguf := next((entry for entry in cached if entry.model == model), None)):
        Path(gguf.path).resolve().unlink()  # Delete the blob first, and then the symlink to it.
        Path(gguf.path).unlink(missing_ok=True)
        return gguf.bytes
    repo = repos.get(model)
    if repo is None:
        raise BadInput(f"{model} is not in the Hub's cache.", nearest(model, repos))
    deletion = scan_cache_dir(constants.HF_HUB_CACHE).delete_revisions(
        *(revision.commit_hash for revision in repo.revisions)
    )
    deletion.execute()
    if repo.repo_path.exists():  # The library only logs what it cannot remove.
        raise Failure(f"Cannot delete all of {repo.repo_path}.", "Check its permissions.")
    return int(deletion.expected_freed_size)


def _cached_repos() -> list[Any]:
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        return [
            repo
            for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if repo.repo_type == "model" and repo.revisions
        ]
    except CacheNotFound:
        return []


def _models_in_repo(repo: Any) -> Iterator[LocalModel]:
    revision = repo.refs.get("main") or max(repo.revisions, key=lambda cached: cached.last_modified)
    folder: Path = revision.snapshot_path
    if any((folder / name).is_file() for name in _MARKERS):
        yield LocalModel(repo.repo_id, str(folder), repo.size_on_disk, bool(_weight_bytes(folder)))
    for file in sorted(folder.rglob("*.gguf")):
        yield LocalModel(f"{repo.repo_id}/{file.relative_to(folder)}", str(file), file.stat().st_size, True)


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
