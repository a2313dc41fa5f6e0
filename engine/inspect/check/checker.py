"""Runs every check on one checkpoint. A fault stops only those checks that depend on what is broken."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from tpuchat.catalog import weight_files
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.source import Source
from tpuchat.doctor.findings import Finding, has_error
from tpuchat.engine.inspect import stored_tensors
from tpuchat.engine.inspect.check import files, generation, keys, roles, template, tokens, training, values
from tpuchat.engine.inspect.check.measure import ValueStats, measure
from tpuchat.engine.inspect.check.reporting import error_of
from tpuchat.engine.loading import adapter_weights, adapters, hf_config
from tpuchat.engine.loading.tokenizer import load_tokenizer
from tpuchat.engine.loading.tokenizer_files import ModelFiles
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions

OnProgress = Callable[[str, int, int], None]  # Takes an activity, how much is done, and the total or else 0.
_SUBJECTS = ("files", "keys", "values", "tokenizer", "template", "generation")


class Checker:
    """Checks checkpoints one after another. A base model that their adapters share is read only once."""

    def __init__(self, options: EngineOptions, download: bool, on_progress: OnProgress) -> None:
        """Without `download`, weights that are not on this host are left unread."""
        self._options, self._download, self._on_progress = options, download, on_progress
        self._bases: dict[str, list[ValueStats]] = {}
        self._found: list[Finding] = []

    def check(self, given: Source) -> list[Finding]:
        self._found = []
        if given.cached_notice:  # The Hub may have a newer commit, which is the one that the user means.
            self._found.append(
                Finding("warning", "revision", given.cached_notice, "Check again once it can be reached.")
            )
        try:
            source, adapter = adapters.locate_with_base(given.name, self._options)
        except Failure as failure:
            self._found.append(error_of("adapter" if given.is_adapter else "files", failure))
            if given.is_whole:
                self._check_weights(given)
        else:
            self._check_model(source, adapter)
        self._found += training.check(given)
        checked = {finding.subject.removeprefix("base ") for finding in self._found}
        unchecked = [subject for subject in _SUBJECTS if subject not in checked]
        if unchecked and has_error(self._found):
            message = f"An error kept these checks from running: {', '.join(unchecked)}."
            self._found.append(Finding("warning", "not checked", message, "Fix the errors, and check again."))
        by_message: dict[str, Finding] = {}  # One damaged file can stop several checks.
        for finding in self._found:
            by_message.setdefault(finding.message, finding)
        return list(by_message.values())

    def _check_model(self, source: Source, adapter: Source | None) -> None:
        config = None
        with self._reporting("config"):
            config = hf_config.read_config(source, self._options.trust_remote_code)
        adapter_stats = self._check_weights(adapter) if adapter else []
        model_stats = self._check_weights(source, adapter, is_tied=config is not None and _is_tied(config))
        if config is not None and adapter_stats is not None:
            with self._reporting("config"):
                self._check_against_config(
                    ModelFiles(self._options, source, adapter, config), model_stats, adapter_stats
                )

    @contextmanager
    def _reporting(self, subject: str) -> Iterator[None]:
        """End the block at a Failure, which becomes a finding."""
        try:
            yield
        except Failure as failure:
            self._found.append(error_of(subject, failure))

    def _check_weights(
        self, source: Source, adapter: Source | None = None, is_tied: bool = False
    ) -> list[ValueStats] | None:
        """Check the files and values of an adapter, or of a model that may be the base of `adapter`.

        Return each tensor's statistics, an empty list if the values were not read, or None if the files are damaged.
        """
        is_base = adapter is not None

        def report(*findings: Finding) -> None:
            self._found += [structs.replace(one, subject=f"base {one.subject}") if is_base else one for one in findings]

        damage = files.find_damage(source)
        if not damage and source.commit and self._download and not is_base:
            fetch_weights(source, partial(self._on_progress, "Downloading"))
            damage = files.find_damage(source)
        report(*damage or files.check(source, adapter))
        if damage:
            return None
        if not source.is_whole:
            message = f"The weights of {source.name} are not on this host, so their values were not read."
            fix = f"To download and read them: tpuchat check {source.name}"
            report(Finding("ok", "values", message) if is_base else Finding("warning", "values", message, fix))
            return []
        if weight_files.are_by_rank(source.weight_files()):
            message = "Each file holds one rank's parts of the tensors, so their values and keys were not read."
            report(Finding("warning", "values", message, "Load it, and save it whole with save_pretrained."))
            return []
        try:
            if is_base and source.name not in self._bases:
                self._bases[source.name] = self._measure(source)
            measured = self._bases[source.name] if is_base else self._measure(source)
        except Failure as failure:
            report(error_of("values", failure))
            return []
        report(*values.check(measured, is_tied))
        return measured

    def _measure(self, source: Source) -> list[ValueStats]:
        if source.gguf:
            from tpuchat.engine.inspect.check import gguf_tensors  # It needs an optional package.

            stored = gguf_tensors.list_tensors(source.folder / source.gguf)
        else:
            stored = [one for name in source.weight_files() for one in stored_tensors.list_file(source, name)]
        done, total = 0, sum(tensor.elements for tensor in stored)

        def advance(elements: int) -> None:
            nonlocal done
            done += elements
            self._on_progress(f"Reading {Path(source.name).name}", done, total)

        return [measure(one, bool(roles.EMBEDDING.search(one.name)), advance) for one in stored if one.elements]

    def _check_against_config(
        self, model: ModelFiles, model_stats: list[ValueStats] | None, adapter_stats: list[ValueStats]
    ) -> None:
        source, adapter, trusted = model.source, model.adapter, model.options.trust_remote_code
        self._on_progress("Checking its keys and its tokenizer", 0, 0)
        with_tower = adapter is not None and adapters.needs_vision_tower(adapter)
        skeleton = hf_config.skeleton(copy.deepcopy(model.config), source.name, torch.float32, trusted, with_tower)
        rows = skeleton.get_input_embeddings().weight.shape[0]
        if model_stats is not None and (source.has_headers or source.is_whole):
            self._found += keys.check(model, with_tower)
        if adapter:
            with self._reporting("adapter"):
                fit = adapters.check(adapter, source, skeleton)
                self._found.append(_adapter_finding(adapter, source, fit, rows))
                rows = fit.vocabulary or rows
        tokenizer = None
        with self._reporting("tokenizer"):
            loaded = load_tokenizer(model)
            tokenizer = loaded.tokenizer
            if loaded.origin and not (adapter or model.options.tokenizer):
                message = f"The folder has no tokenizer files, so those of {loaded.origin} were checked."
                fix = "transformers itself would not find them. Call the tokenizer's save_pretrained on this folder."
                self._found.append(Finding("warning", "tokenizer", message, fix))
            vocabulary = Vocabulary(tokenizer, generation.eos_ids(source, model.config))
            stored_rows = (one.row_peaks for one in (*adapter_stats, *(model_stats or ())) if one.row_peaks is not None)
            markers, text_config = template.markers(vocabulary), model.config.get_text_config()
            self._found += tokens.check(tokenizer, rows, text_config, markers, next(stored_rows, None))
            self._found += template.check(vocabulary)
        self._found += generation.check(source, model.config, tokenizer, rows)


def _is_tied(config: Any) -> bool:
    """A model with a vision tower may say so in its own config, which then outranks that of its text part."""
    return bool(getattr(config, "tie_word_embeddings", getattr(config.get_text_config(), "tie_word_embeddings", False)))


def _adapter_finding(adapter: Source, base: Source, fit: adapters.Fit, base_rows: int) -> Finding:
    saved_rows = {size for tensor in adapter_weights.read(adapter).values() for size in tensor.shape}
    if fit.vocabulary and fit.vocabulary not in saved_rows:
        sizes = f"Its tokenizer has {fit.vocabulary:,} tokens and the base's embedding {base_rows:,} rows"
        fix = "Train it with the embedding and the output layer in modules_to_save."
        return Finding("warning", "adapter", f"{sizes}, and it holds no embedding for the new ones.", fix)
    return Finding("ok", "adapter", f"Its weights fit its config and its base, {base.name}.")
