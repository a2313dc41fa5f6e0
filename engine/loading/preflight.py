"""What can be said about a model's files before its weights are read. The engine, `plan` and `inspect` all ask here."""

from collections.abc import Iterator
from typing import Any

from tpuchat.catalog import contents, weight_files
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpuchat.engine.generation import custom_generate
from tpuchat.engine.loading import hf_config, leftovers
from tpuchat.engine.loading.checkpoint import Checkpoint
from tpuchat.errors import BadInput
from tpuchat.protocol.records import Problem


def notices(source: Source, adapter: Source | None, config: Any, trust_remote_code: bool) -> Iterator[str]:
    """Name the files, code and abilities of a model that are not used."""
    yield from dict.fromkeys(one.cached_notice for one in (source, adapter) if one and one.cached_notice)
    is_adapter_beside = adapter is not None and adapter.name == source.name
    yield from contents.notices(source, used_elsewhere=adapter.weight_files() if adapter and is_adapter_beside else ())
    has_adapter = source.has(ADAPTER_CONFIG) and any(map(source.has, ADAPTER_WEIGHTS)) and not source.gguf
    if has_adapter and not adapter:
        differ = f"The weights of {source.name} differ from the base of the adapter beside them"
        yield f"{differ}, so it is taken to be merged in. To apply it as well, add --adapter {source.name}."
    if other_inputs := hf_config.other_inputs(config):
        yield f"{source.name} can also take {other_inputs}, but only text is used here."
    if not trust_remote_code and hf_config.has_own_code(config):
        yield f"{source.name} has code of its own, but transformers' is used. --trust-remote-code would run its own."
    if not trust_remote_code and source.has(custom_generate.FILE):
        ignored = f"{source.name} has its own decoding method in {custom_generate.FILE}, which is not used."
        yield f"{ignored} {hf_config.TRUST_IT}"


def check_weights(source: Source, config: Any, trust_remote_code: bool, expands: bool) -> list[str]:
    """Raise BadInput if the weights would not load, and return the notices that loading them would give.

    Of weights that are not downloaded yet, this only checks that they exist.
    """
    source.weight_files()  # This raises if there are none.
    if source.commit and not source.is_whole:
        return []
    fetch_weights(source)  # With nothing to download, this checks that the files are whole.
    weight_files.require_latest(source)
    leftovers.require_no_newer_pickle(source)
    return Checkpoint(source, config, trust_remote_code, expands).check()


def survey(
    source: Source, adapter: Source | None, config: Any, trust_remote_code: bool, expands: bool
) -> tuple[list[str], Problem | None]:
    """Return the notices that loading would give, and what would stop it. A config with no weights is no fault here."""
    found = list(notices(source, adapter, config, trust_remote_code))
    try:
        if weight_files.chosen(source) or contents.has_other_weights(source):
            found += check_weights(source, config, trust_remote_code, expands)
    except BadInput as failure:
        return found, failure.problem
    return found, None
