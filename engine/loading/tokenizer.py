"""Loads the tokenizer that goes with a model, and explains why one cannot be loaded."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from tpuchat.catalog import fingerprints
from tpuchat.catalog.source import Source
from tpuchat.engine.loading import tokenizer_files
from tpuchat.engine.loading.hf_config import TRUST_IT
from tpuchat.engine.loading.tokenizer_files import LocatedModel
from tpuchat.errors import BadInput, pip, summarize
from tpuchat.protocol.records import Fingerprints

PADDING_SHARE = 0.1  # Models round their embedding up, by at most about this much.
_MODULES = {  # Of the packages that read a tokenizer which has no tokenizer.json.
    "sentencepiece": "sentencepiece",
    "protobuf": "google.protobuf",
    "tiktoken": "tiktoken",
    "mistral-common": "mistral_common",
}


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: Any
    origin: str | None  # Where it came from, if not from the model or its adapter.
    files: Fingerprints  # Of that origin, if it is a local folder.
    notices: list[str]


def require_tokenizer(located: LocatedModel) -> None:
    """Refuse, before the weights are downloaded, a tokenizer that is missing or that needs something which is."""
    source = tokenizer_files.find(located).source
    if located.options.tokenizer or not (source.gguf or source.has("tokenizer.json")):
        _read(source, located)


def load_tokenizer(located: LocatedModel) -> LoadedTokenizer:
    source, notice = tokenizer_files.find(located)
    is_own = source in (located.source, located.adapter)
    files = {} if is_own or source.commit else fingerprints.take([source.name])
    tokenizer = _read(source, located)
    notices = list(filter(None, (notice, "" if is_own else source.cached_notice)))
    if not tokenizer.chat_template:
        tokenizer.chat_template = _processors_template(source)
    if not tokenizer.chat_template and source.has("tekken.json") and not _is_installed("mistral-common"):
        notices.append(f"The chat template of {source.name} comes from mistral-common. {_install('mistral-common')}")
    if _has_untrusted_code(source, located):
        notices.append(
            f"{source.name} has a tokenizer class of its own, which runs only with --trust-remote-code. "
            f"transformers' {type(tokenizer).__name__} is used instead, and may give other tokens."
        )
    size = getattr(located.config.get_text_config(), "vocab_size", None)
    if size and not is_own and not (1 - PADDING_SHARE) * size <= len(tokenizer) <= size:
        notices.append(f"The tokenizer has {len(tokenizer):,} tokens and the model {size:,}, so they may not match.")
    return LoadedTokenizer(tokenizer, None if is_own else source.name, files, notices)


def _read(source: Source, located: LocatedModel) -> Any:
    for name in ("tokenizer_config.json", "generation_config.json"):
        source.table(name)  # Refuses a damaged file with a clearer message than transformers gives.
    try:
        tokenizer = _from_files(source, located)
    except Exception as error:
        raise _explain(source, located, error) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not source.has("tokenizer.json"):
        raise _explain(source, located, ValueError("it has no vocabulary."))  # transformers made an empty one.
    return tokenizer


def _from_files(source: Source, located: LocatedModel) -> Any:
    if source.has("tekken.json") and not (source.gguf or source.has("tokenizer.json")):
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        return convert_tekken_tokenizer(str(source.folder / "tekken.json"))
    options: dict[str, Any] = {"gguf_file": source.gguf, "config": located.config} if source.gguf else {}
    if not (source.has("config.json") or source.has("tokenizer_config.json")):
        options["config"] = located.config  # Nothing else tells the tokenizer's class.
    trusted = located.options.trust_remote_code
    # Without `mistral_format`, transformers prefers mistral-common's class, which cannot render a template.
    return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trusted, mistral_format=False, **options)


def _processors_template(source: Source) -> str | None:
    """Return the template in chat_template.json, which transformers reads only for a processor."""
    template = source.table("chat_template.json").get("chat_template")
    if not isinstance(template, str | None):
        cause = f"chat_template.json of {source.name} has a chat_template that is not text."
        raise BadInput(cause, source.repair_hint("chat_template.json"))
    return template


def _explain(source: Source, located: LocatedModel, error: Exception) -> BadInput:
    subject = f"The tokenizer of {source.name}"
    if _has_untrusted_code(source, located):
        return BadInput(f"{subject} needs Python code from its own repository.", TRUST_IT)
    if missing := [package for package in _packages_for(source, error) if not _is_installed(package)]:
        return BadInput(f"{subject} needs {' and '.join(missing)}.", _install(*missing))
    return BadInput(f"{subject} cannot be read: {summarize(error)}", source.repair_hint("tokenizer.json"))


def _packages_for(source: Source, error: Exception) -> list[str]:
    """Return the packages that read these files. transformers' own error names only the last one that it tried."""
    if isinstance(error, ImportError) and error.name in _MODULES:  # A tokenizer's own code may import any of them.
        return [error.name]
    if source.has("tokenizer.json") or source.gguf:
        return []
    if source.has("tekken.json"):
        return ["mistral-common"]
    for file in [*source.folder.glob("*.model"), *source.folder.glob("*.tiktoken")]:
        # Both kinds go by the name tokenizer.model. SentencePiece's is a protobuf, which starts with this byte.
        return ["sentencepiece", "protobuf"] if file.read_bytes().startswith(b"\n") else ["tiktoken"]
    return []


def _has_untrusted_code(source: Source, located: LocatedModel) -> bool:
    classes = source.table("tokenizer_config.json").get("auto_map") or {}
    has_code = isinstance(classes, list) or "AutoTokenizer" in classes  # A list is the older form.
    return has_code and not located.options.trust_remote_code


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(_MODULES[package]) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def _install(*packages: str) -> str:
    return f"Install it with: {pip('install', *packages)}"
