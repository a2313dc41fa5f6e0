"""Locates a model and fetches its small files, so that it can be planned before its weights are downloaded."""

from dataclasses import replace
from pathlib import Path

from tpuchat.catalog import contents, hub
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.errors import BadInput
from tpuchat.text import one_line

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", "README.md")


def locate(model: str, revision: str | None = None, with_code: bool = False) -> Source:
    """Find a model by its absolute path or Hub id. A GGUF file's name may follow either, and a subfolder the id.

    For a Hub model, this downloads the config and tokenizer files, and with `with_code` also the Python files.
    """
    is_gguf = model.endswith(".gguf") and not Path(model).is_dir()
    if Path(model).is_absolute():
        gguf = Path(model).name if is_gguf else None
        source = _in_folder(Path(model).parent if is_gguf else Path(model))
    else:
        parts = model.split("/")
        repo, rest = "/".join(parts[:2]), "/".join(parts[2:])  # A Hub id has two parts, and the rest is a path in it.
        gguf, subfolder = (rest or None, "") if is_gguf else (None, rest)
        try:
            source = _on_hub(repo, subfolder, revision, with_code)
        except hub.Unreachable as error:
            source = _in_cache(repo, subfolder, revision, gguf, error)
    if gguf or not (source.has("config.json") or source.is_adapter):
        return _as_gguf(source, gguf)
    source.table("config.json")  # Raises now if the config is not valid JSON.
    return source


def _as_gguf(source: Source, name: str | None) -> Source:
    """Narrow a source to the GGUF file `name`, or to its only GGUF file."""
    files = sorted(file for file in {*source.remote_sizes, *source.files()} if file.endswith(".gguf"))
    choices = f"Name one of its files, such as {source.name}/{files[0]}." if files else ""
    if name and not source.has(name):
        raise BadInput(f"{source.name} has no file {name}.", choices or "Check the name.")
    if not name and len(files) > 1:
        raise BadInput(f"{source.name} holds {len(files)} GGUF files: {one_line(', '.join(files), 300)}.", choices)
    if not name and not files:
        raise contents.refusal_without_config(source)
    if source.subfolder:  # A GGUF file is named by its whole path in the repo.
        return locate(f"{source.name}/{files[0]}", source.commit)
    name = name or files[0]
    return replace(source, name=f"{source.name}/{name}", gguf=name)


def _in_folder(folder: Path) -> Source:
    if not folder.is_dir():
        fix = "Give the folder that save_pretrained wrote, or a Hub id in the form org/name."
        if folder.name.startswith("checkpoint-") and (saved := sorted(folder.parent.glob("checkpoint-*"))):
            fix = f"That run has {one_line(', '.join(path.name for path in saved), 300)}."
        raise BadInput(f"{folder} is not a folder." if folder.exists() else f"There is no folder {folder}.", fix)
    return Source(str(folder), folder)


def _on_hub(repo: str, subfolder: str, revision: str | None, with_code: bool) -> Source:
    from huggingface_hub import HfApi, snapshot_download

    name, prefix = (f"{repo}/{subfolder}", f"{subfolder}/") if subfolder else (repo, "")
    suffixes = (*_SMALL_SUFFIXES, ".py") if with_code else _SMALL_SUFFIXES
    folders = ("", "additional_chat_templates", *(["custom_generate"] if with_code else []))
    with hub.translate_errors(name):
        info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=hub.TIMEOUT_SECONDS)
        files = (file for file in info.siblings or [] if file.rfilename.startswith(prefix))
        sizes = {file.rfilename.removeprefix(prefix): file.size or 0 for file in files}
        if subfolder and not sizes:
            raise BadInput(f"{repo} has no folder {subfolder}.", "Check the name.")
        small = [prefix + file for file in sizes if file.endswith(suffixes) and file.rpartition("/")[0] in folders]
        snapshot = Path(snapshot_download(repo, revision=revision, allow_patterns=small))
        (snapshot / subfolder).mkdir(parents=True, exist_ok=True)  # A repo of GGUF files may have no small files.
    return Source(name, snapshot / subfolder, snapshot.name, sizes, subfolder=subfolder)


def _in_cache(repo: str, subfolder: str, revision: str | None, gguf: str | None, why: hub.Unreachable) -> Source:
    from huggingface_hub import try_to_load_from_cache

    name = f"{repo}/{subfolder}" if subfolder else repo
    for marker in [Path(gguf)] if gguf else [Path(subfolder, "config.json"), Path(subfolder, ADAPTER_CONFIG)]:
        if isinstance(cached := try_to_load_from_cache(repo, str(marker), revision=revision), str):
            snapshot = Path(cached).parents[len(marker.parts) - 1]
            return Source(name, snapshot / subfolder, snapshot.name, unreachable=why.problem.cause, subfolder=subfolder)
    raise hub.Unreachable(f"{name} is not in the local cache. {why.problem.cause}", why.problem.fix)
