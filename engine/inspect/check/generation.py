"""Looks for generation settings that contradict each other, the config or the tokenizer."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from transformers import GenerationConfig

from tpuchat.catalog.source import Source
from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check.reporting import collect
from tpuchat.engine.inspect.check.tokens import describe_token
from tpuchat.engine.loading import generation_defaults
from tpuchat.errors import BadInput, Failure, summarize

FILE = "generation_config.json"
_ID_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id")
_LOWER_AND_UPPER = (("min_length", "max_length"), ("min_new_tokens", "max_new_tokens"))


def eos_ids(source: Source, config: Any) -> frozenset[int]:
    """Return the tokens at which generate() stops. Unlike tpuchat, it reads only one of the files."""
    try:
        return frozenset(_ids(_settings(source, config).get("eos_token_id")))
    except Failure:  # `check` reports it.
        return frozenset(_ids(getattr(config.get_text_config(), "eos_token_id", None)))


def check(source: Source, config: Any, tokenizer: Any | None, rows: int) -> list[Finding]:
    """`rows` is the number of rows in the embedding."""
    name = FILE if source.has(FILE) else "config.json"
    stops = [describe_token(tokenizer, id) if tokenizer else f"id {id}" for id in sorted(eos_ids(source, config))]
    ending = f"A reply ends at {' or '.join(stops)}." if stops else "There is no EOS, so only a limit ends a reply."
    return collect("generation", _faults(source, config, tokenizer, rows, name), f"{name} is consistent. {ending}")


def _settings(source: Source, config: Any) -> dict[str, Any]:
    if source.has(FILE):
        return source.table(FILE)
    ids = {name: getattr(config.get_text_config(), name, None) for name in _ID_SETTINGS}
    return ids | {name: value for name in _ID_SETTINGS if (value := getattr(config, name, None)) is not None}


def _ids(value: object) -> list[int]:
    return [id for id in (value if isinstance(value, list) else [value]) if isinstance(id, int)]


def _faults(source: Source, config: Any, tokenizer: Any | None, rows: int, name: str) -> Iterator[Finding]:
    settings = _settings(source, config)
    if not source.has(FILE) and not source.gguf and source.commit is None:
        message = f"{FILE} is missing, so the base model's sampling settings and any further EOS are lost."
        yield Finding("warning", "generation", message, "Copy it from the base model, or save with save_pretrained.")
    yield from _token_faults(settings, rows, name)
    yield from _eos_disagreements(settings, config, tokenizer, name)
    for lower, upper in _LOWER_AND_UPPER:
        least, most = settings.get(lower), settings.get(upper)
        if isinstance(least, int) and isinstance(most, int) and least > most:
            message = f"{lower} is {least}, which is more than {upper}, {most}."
            yield Finding("warning", "generation", message, f"Change one of them in {name}.")
    if settings.get("do_sample") and settings.get("temperature") == 0:
        message = "do_sample is true with a temperature of 0, which generate() refuses."
        yield Finding("error", "generation", message, f"For greedy replies, set do_sample to false in {name}.")
    yield from _objections_of_transformers(settings, name)


def _token_faults(settings: dict[str, Any], rows: int, name: str) -> Iterator[Finding]:
    for key in _ID_SETTINGS:
        value = settings.get(key)
        given = [] if value is None else value if isinstance(value, list) else [value]
        if given != _ids(value):
            yield Finding("error", "generation", f"{key} is {value!r}, not a token's id.", f"Give a number in {name}.")
        elif beyond := [id for id in given if id >= rows or (id < 0 and key == "eos_token_id")]:
            message = f"{key} has the id {beyond[0]:,}, but the model's ids go from 0 to {rows - 1:,}."
            yield Finding("error", "generation", message, f"Give the tokenizer's id for that token in {name}.")
    words = settings.get("bad_words_ids")
    banned = _ids(settings.get("suppress_tokens"))
    banned += [ids[0] for ids in map(_ids, words if isinstance(words, list) else []) if len(ids) == 1]
    if suppressed := sorted(set(banned) & set(_ids(settings.get("eos_token_id")))):
        message = f"The EOS {suppressed[0]} is also in suppress_tokens or bad_words_ids, which forbid it."
        yield Finding("warning", "generation", message, f"Take it out of that list in {name}.")


def _eos_disagreements(settings: dict[str, Any], config: Any, tokenizer: Any | None, name: str) -> Iterator[Finding]:
    stops = set(_ids(settings.get("eos_token_id")))
    in_config = set(_ids(getattr(config.get_text_config(), "eos_token_id", None)))
    if tokenizer and (own := tokenizer.eos_token_id) is not None and own not in stops:
        whose, ignored = f"The tokenizer's EOS, {describe_token(tokenizer, own)},", {own}
    elif in_config and in_config.isdisjoint(stops):
        whose, ignored = f"The EOS of config.json, id {min(in_config)},", in_config
    else:
        return
    message = f"{whose} is not an eos_token_id in {name}, so generate() does not stop there."
    yield Finding("warning", "generation", message, f"Set eos_token_id to {sorted(stops | ignored)} in {name}.")


def _objections_of_transformers(settings: dict[str, Any], name: str) -> Iterator[Finding]:
    try:
        parsed = GenerationConfig.from_dict(copy.deepcopy(settings))
    except Exception as error:  # A value of the wrong type can raise nearly anything.
        raise BadInput(f"transformers refuses {name}: {summarize(error)}", f"Correct that in {name}.") from error
    for notice in generation_defaults.sampling(SimpleNamespace(generation_config=parsed)).notices:
        yield Finding("warning", "generation", notice, f"Correct or remove it in {name}.")
    try:
        parsed.validate(strict=True)
    except ValueError as error:
        # Each objection is a line of the form "- `top_p`: what is wrong. You should do this."
        for line in str(error).replace("`", "").splitlines():
            if line.startswith("- "):
                message, _, advice = line.partition(": ")[2].partition(" You should ")
                fix = f"In {name}, {advice}" if advice else f"Correct that in {name}."
                yield Finding("warning", "generation", message.replace(" -- this flag is", ", which is"), fix)
