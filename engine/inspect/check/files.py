"""Looks for files that are missing, damaged, or left over from another save."""

from collections import defaultdict
from collections.abc import Iterator

from tpuchat.catalog import tensors, weight_files
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check.reporting import collect, error_of
from tpuchat.engine.loading import leftovers, state_dict
from tpuchat.errors import Failure
from tpuchat.text import listing, plural, size

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_SMALL_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json")
_UNFINISHED = (".tmp", ".part", ".partial", ".incomplete", ".gstmp")


def find_damage(source: Source) -> list[Finding]:
    """Return the errors that keep the weights from being read at all."""
    return collect("files", _damage(source))


def check(source: Source, adapter: Source | None) -> list[Finding]:
    """Check a folder whose weights can be read. `adapter` is the one that is applied to them, if any."""
    names = source.weight_files()
    total = size(sum(map(source.size, names)))
    if_none = f"{plural(len(names), 'weight file')} of {total}, with none missing or left over."
    return collect("files", () if source.gguf else _faults(source, adapter), if_none)


def _damage(source: Source) -> Iterator[Finding]:
    names = source.weight_files()
    if missing := [name for name in names if not source.has(name)]:
        message = f"Missing weight files, {len(missing)} of {len(names)}: {listing(missing)}."
        yield Finding("error", "files", message, "If it is still being saved, wait. Otherwise copy the whole model.")
    for name in filter(source.has, names):
        try:
            if source.gguf:
                tensors.read_all(source)
            elif name.endswith(".safetensors") or (source.folder / name).is_file():
                state_dict.read_file(source, name)
        except Failure as failure:
            yield error_of("files", failure)


def _faults(source: Source, adapter: Source | None) -> Iterator[Finding]:
    used, files = source.weight_files(), source.files()
    applied = adapter.weight_files() if adapter and adapter.name == source.name else []
    has_idle_adapter = source.has(ADAPTER_CONFIG) and not (source.is_adapter or applied)
    if has_idle_adapter:
        message = f"{ADAPTER_CONFIG} lies beside a full model, so transformers would add an adapter on top of it."
        yield Finding("warning", "files", message, "If the adapter is merged in, move its files out of the folder.")
    accounted_for = [*ADAPTER_WEIGHTS] if has_idle_adapter else applied
    if source.as_adapter and source.has("config.json"):  # The full model beside an adapter is its base.
        accounted_for = weight_files.of_model(source)
    if others := [name for name in weight_files.left_over(source) if name not in accounted_for]:
        message = f"Leftover weight files, which are not loaded: {listing(others)}. The weights are in {listing(used)}."
        if not source.is_adapter and set(others) & set(weight_files.found_by_transformers(source)):
            message += " transformers itself would load the leftover."
        yield Finding("warning", "files", message, "Move the save that you do not want out of the folder.")
    if unfinished := sorted(name for name in files if name.endswith(_UNFINISHED) or name.startswith(".tmp")):
        message = f"Left by a save or a copy that did not finish: {listing(unfinished)}."
        yield Finding("warning", "files", message, "If nothing is still writing them, delete them.")
    for index in () if source.is_adapter else filter(source.has, _INDEXES):
        yield from _index_faults(source, index)
    for name in _SMALL_FILES:
        source.table(name)  # This raises if it is damaged.
    in_config = source.table("tokenizer_config.json").get("chat_template")
    in_own_file = source.text("chat_template.jinja")
    if in_own_file and isinstance(in_config, str) and in_config.strip() != in_own_file.strip():
        message = "chat_template.jinja, which is used, differs from the template left in tokenizer_config.json."
        yield Finding("warning", "files", message, "Remove the one that the model was not trained with.")
    weight_files.require_latest(source)
    leftovers.require_no_newer_pickle(source)


def _index_faults(source: Source, index: str) -> Iterator[Finding]:
    """Compare an index with what its shards really hold."""
    weight_map, used = source.table(index).get("weight_map"), source.weight_files()
    listed = {key: str(name) for key, name in weight_map.items()} if isinstance(weight_map, dict) else {}
    if sorted(set(listed.values())) != used:
        if source.commit is None:  # A repo often has an index for each format.
            message = f"{index} is left over from another save, and does not list {listing(used)}."
            yield Finding("warning", "files", message, "Delete it.")
        return
    if not (source.has_headers or source.is_whole):
        return
    holders = defaultdict(list)
    for name in used:
        for key in state_dict.read_file(source, name):
            holders[key].append(name)
    fix = "The shards may come from different saves. Copy them and their index again, from one."
    if twice := [key for key, names in holders.items() if len(names) > 1]:
        yield Finding("error", "files", f"Stored in more than one shard: {listing(twice)}.", fix)
    if misplaced := [key for key, name in listed.items() if name not in holders.get(key, ())]:
        yield Finding("warning", "files", f"Not in the shard that {index} names: {listing(misplaced)}.", fix)
