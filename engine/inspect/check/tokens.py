"""Compares the tokenizer with the embedding, and with the special tokens that the configs name."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tpuchat.doctor.findings import Finding
from tpuchat.engine.inspect.check.reporting import collect
from tpuchat.engine.loading.tokenizer import PADDING_SHARE
from tpuchat.text import listing, plural

_MEDIA_TOKEN = re.compile(r"<.*(image|video|audio).*>")  # Gemma 3's text models have no row for theirs.
_UNTRAINED_ROW = 1e-4  # As a share of the median row. Weight decay shrinks a row that no text ever used.
_COPY_THE_TOKENIZER = "Save the tokenizer that the model was trained with into its folder."


def check(tokenizer: Any, rows: int, config: Any, used_ids: set[int], row_peaks: Tensor | None) -> list[Finding]:
    """`used_ids` are the special tokens of every prompt, and `row_peaks` the largest magnitude in each stored row."""
    faults = [*_size_faults(tokenizer, rows), *_bos_faults(tokenizer, config)]
    if row_peaks is not None and len(row_peaks) == rows:
        faults += _untrained(tokenizer, used_ids - {getattr(config, "pad_token_id", None)}, row_peaks)
    return collect("tokenizer", faults, f"{len(tokenizer):,} tokens, for an embedding of {rows:,} rows.")


def describe_token(tokenizer: Any, token_id: int) -> str:
    """Return a token as messages name it, with its id."""
    token = tokenizer.convert_ids_to_tokens(token_id) if 0 <= token_id < len(tokenizer) else None
    return f"{token} (id {token_id})" if token else f"id {token_id}"


def _size_faults(tokenizer: Any, rows: int) -> Iterator[Finding]:
    sizes = f"The tokenizer has {len(tokenizer):,} tokens and the embedding {rows:,} rows"
    ids = tokenizer.get_vocab()
    if beyond := [token for token, id in ids.items() if id >= rows and not _MEDIA_TOKEN.fullmatch(token)]:
        names = listing(sorted(beyond, key=ids.get))
        message = f"{sizes}, so {plural(len(beyond), 'token')} would crash the model: {names}."
        resize = "If you added them, call model.resize_token_embeddings(len(tokenizer)) before training."
        yield Finding(
            "error", "tokenizer", message, f"{resize} Otherwise the tokenizer is the wrong one. {_COPY_THE_TOKENIZER}"
        )
    elif len(tokenizer) < (1 - PADDING_SHARE) * rows:
        message = f"{sizes}, which is more than padding explains. It may be another model's."
        yield Finding("warning", "tokenizer", message, _COPY_THE_TOKENIZER)


def _bos_faults(tokenizer: Any, config: Any) -> Iterator[Finding]:
    own, declared, ids = tokenizer.bos_token_id, getattr(config, "bos_token_id", None), tokenizer.encode("a")
    if own is not None and ids[:2] == [own, own]:
        message = f"A double BOS: the tokenizer by itself begins every text with {tokenizer.bos_token} twice."
        yield Finding("error", "tokenizer", message, "Remove one from the post_processor in tokenizer.json.")
    if own is not None and isinstance(declared, int) and own != declared:
        in_tokenizer, in_config = describe_token(tokenizer, own), describe_token(tokenizer, declared)
        message = f"Its BOS is {in_tokenizer}, but that of config.json is {in_config}."
        yield Finding("warning", "tokenizer", message, f"If it is the right tokenizer, set bos_token_id to {own}.")


def _untrained(tokenizer: Any, used_ids: set[int], row_peaks: Tensor) -> Iterator[Finding]:
    floor = _UNTRAINED_ROW * float(row_peaks.median())
    if dead := [
        describe_token(tokenizer, id) for id in sorted(used_ids) if id < len(row_peaks) and row_peaks[id] < floor
    ]:
        message = f"The embedding is zero, or nearly, for tokens that the chat template writes: {listing(dead)}."
        fix = "Train the embedding and the output layer too (modules_to_save in LoRA), or use tokens that it knows."
        yield Finding("warning", "tokenizer", message, fix)
