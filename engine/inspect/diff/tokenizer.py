"""Finds what changed in the tokenizer and the chat template.

Each tokenizer is compared as transformers loads it, since saving one again rewrites its files in another form.
"""

import difflib
import hashlib
import re
from typing import Any, NamedTuple

import msgspec
from transformers import PreTrainedConfig

from tpuchat.catalog.source import Source
from tpuchat.engine.inspect.diff import settings
from tpuchat.engine.inspect.diff.side import Side
from tpuchat.engine.loading import tokenizer_files
from tpuchat.engine.loading.tokenizer import load_tokenizer
from tpuchat.engine.loading.tokenizer_files import ModelFiles
from tpuchat.errors import BadInput
from tpuchat.protocol.diff import Changes, TokenChanges
from tpuchat.protocol.options import EngineOptions

_MOST_LISTED = 20
_LONG_LINE = 200
_TOKENIZER_FILE = re.compile(r"[^/]*(token|vocab|merges|tekken|chat_template|\.model)[^/]*(/[^/]*\.jinja)?")
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_ATTRIBUTES = ("padding_side", "truncation_side", "model_max_length", "clean_up_tokenization_spaces")


class TokenizerDiff(NamedTuple):
    settings: Changes | None
    tokens: dict[str, TokenChanges]
    chat_template: list[str]
    notices: list[str]


class _Summary(NamedTuple):
    """What is compared of a tokenizer. It takes far less memory than the tokenizer, so only one is loaded at a time."""

    ids: dict[str, int]
    settings: dict[str, Any]
    chat_template: str


def compare(before: Side, after: Side) -> TokenizerDiff:
    located, notices = (_located(before), _located(after)), []
    try:
        sources = [tokenizer_files.find(one).source for one in located]
        for side, source in zip((before, after), sources, strict=True):
            if source not in side.sources:
                notices.append(f"{side.name} has no tokenizer, so that of {source.name} stands for it.")
        if before.architecture == after.architecture and _digests(sources[0]) == _digests(sources[1]):
            return TokenizerDiff({}, {}, [], notices)
        old, new = map(_summarize, located)
    except BadInput as failure:
        return TokenizerDiff(None, {}, [], [f"{failure.problem.cause} The tokenizers and templates are not compared."])
    shared = old.ids.keys() & new.ids.keys()
    kinds = {
        "added": sorted(new.ids.keys() - shared, key=new.ids.__getitem__),
        "removed": sorted(old.ids.keys() - shared, key=old.ids.__getitem__),
        "renumbered": sorted((token for token in shared if old.ids[token] != new.ids[token]), key=old.ids.__getitem__),
    }
    tokens = {kind: TokenChanges(len(found), found[:_MOST_LISTED]) for kind, found in kinds.items() if found}
    if reused := len(set(old.ids.values()) & {new.ids[token] for token in (*kinds["added"], *kinds["renumbered"])}):
        notices.append(
            f"The tokenizers differ: {reused:,} of the ids stand for other tokens in {after.name}."
            " The embeddings are still compared row by row."
        )
    template = difflib.unified_diff(_lines(old.chat_template), _lines(new.chat_template), n=2, lineterm="")
    without_file_names = list(template)[2:]
    return TokenizerDiff(settings.between(old.settings, new.settings), tokens, without_file_names, notices)


def _located(side: Side) -> ModelFiles:
    options = EngineOptions(trust_remote_code=side.trust_remote_code)
    return ModelFiles(options, side.model, side.adapter, side.config or PreTrainedConfig())


def _digests(source: Source) -> dict[str, bytes]:
    """Hash the tokenizer's files. The checkpoints of one run have the same ones, which then need not be loaded."""
    paths = {name: source.folder / name for name in source.files(depth=2) if _TOKENIZER_FILE.fullmatch(name)}
    return {name: hashlib.sha256(path.read_bytes()).digest() for name, path in paths.items() if path.is_file()}


def _summarize(located: ModelFiles) -> _Summary:
    tokenizer = load_tokenizer(located).tokenizer
    found = {"tokens": len(tokenizer), **tokenizer.special_tokens_map}
    found |= {name: getattr(tokenizer, name, None) for name in _ATTRIBUTES}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        parts = msgspec.json.decode(backend.to_str(), type=dict[str, msgspec.Raw])
        found |= {step: msgspec.json.decode(parts[step]) for step in _STEPS}
        if merges := msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw]).get("merges"):
            found["merges_sha256"] = hashlib.sha256(merges).hexdigest()[:12]
    template = tokenizer.chat_template or ""
    if isinstance(template, dict):  # It has several, by name.
        template = "\n".join(f"{{# {name} #}}\n{source}" for name, source in sorted(template.items()))
    return _Summary(tokenizer.get_vocab(), found, template)


def _lines(template: str) -> list[str]:
    """Split a template into lines. Many are written as one long line, so such a line is split after each tag."""
    lines = template.split("\n") if template else []
    return [part for line in lines for part in (re.split(r"(?<=%})(?=.)", line) if len(line) > _LONG_LINE else [line])]
