"""Hands a checkpoint to from_pretrained: as its folder if that reads correctly, or else as a mended state dict."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from transformers import GenerationConfig, GgufConfig, modeling_utils

from tpuchat.catalog import weight_files
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.engine.loading import dequantize, hf_config, load_report, peft_keys, quantization, state_dict, wrappers
from tpuchat.engine.loading.state_dict import StateDict
from tpuchat.errors import BadInput, summarize

log = logging.getLogger(__name__)


class Checkpoint:
    """A model's weights, once their files are on this host. Opening them reads only their names and shapes."""

    def __init__(
        self, source: Source, config: Any, trust_remote_code: bool, expands: bool, with_vision_tower: bool = False
    ) -> None:
        """`expands` says that a quantized checkpoint is to be turned into plain weights.

        `with_vision_tower` asks for the class with the vision tower, where there is also one without.
        """
        self._auto_class = hf_config.auto_class(config, source.name, with_vision_tower)
        self._source, self._config, self._trusted = source, config, trust_remote_code
        self._skeleton = hf_config.skeleton(
            copy.deepcopy(config), source.name, torch.float32, trust_remote_code, with_vision_tower
        )
        self.notices: list[str] = []
        settings = quantization.settings_of(config)
        self._dequantizes = expands and settings.get("quant_method") in dequantize.METHODS
        self._stays_packed = bool(settings) and not self._dequantizes
        # Only transformers can put the tensors of a GGUF file, or those of several ranks, together.
        is_opaque = source.gguf or weight_files.are_by_rank(source.weight_files())
        self._stored = {} if is_opaque else state_dict.read(source)
        self.state = self._without_wrappers(self._stored)  # By the names that transformers is given.
        if self._dequantizes:
            self.state = dequantize.expanded(self.state, settings)

    def check(self) -> list[str]:
        """Load on the meta device, to find out what `load` would refuse or report without reading any weights."""
        if not self.state or self._stays_packed or self._config.extra_files:
            return self.notices
        try:
            report = self.load_on_meta({key: tensor.on_meta() for key, tensor in self.state.items()})
        except Exception:  # A conversion may need real values. The real load then decides.
            log.info("The weights of %s cannot be checked on the meta device", self._source.name, exc_info=True)
            return self.notices
        return self._review(report)

    def load_on_meta(self, state: dict[str, torch.Tensor]) -> load_report.Report:
        """Return transformers' report on loading these meta tensors into the unquantized model."""
        return self._from_state_dict(state, packed=False, dtype=torch.float32, device_map="meta", use_kernels=False)[1]

    def load(self, **options: Any) -> tuple[Any, list[str]]:
        """Return the model, and the notices about its weights. `options` go to from_pretrained."""
        if self.state and not self._folder_reads_correctly():
            model, report = self._from_state_dict(self.state, self._stays_packed, **options)
            model.config.name_or_path = model.name_or_path = str(self._source.folder)
            model.generation_config = self._generation_config()
        else:
            model, report = self._from_folder(**options)
        return model, self._review(report)

    def _without_wrappers(self, stored: StateDict) -> StateDict:
        source, own_names = self._source, wrappers.module_names(self._skeleton)
        unwrapped = wrappers.unwrap(stored, source.name, own_names)
        self.notices += unwrapped.notices(source.name)
        if not peft_keys.is_raw(unwrapped.state) or "lora_A" in own_names:
            return unwrapped.state
        if not source.has(ADAPTER_CONFIG):
            cause = f"{source.name} holds a PEFT model's raw state dict, which does not record the adapter's settings."
            fix = f"Put the run's {ADAPTER_CONFIG} in the folder: LoraConfig(...).save_pretrained(FOLDER) writes it."
            raise BadInput(cause, fix)
        return peft_keys.of_base(unwrapped.state)

    def _folder_reads_correctly(self) -> bool:
        source = self._source
        is_mended = self._dequantizes or self.state.keys() != self._stored.keys()
        # transformers misses a state dict that is nested in a pickle, but a quantizer or remote code may need the file.
        is_ours_to_read = not (source.has_headers or self._stays_packed or self._skeleton.is_remote_code())
        has_other_files = source.weight_files() != weight_files.found_by_transformers(source)
        index = "model.safetensors.index.json"  # transformers fails on one that has no metadata.
        has_bare_index = source.has(index) and "metadata" not in source.table(index)
        would_attach_an_adapter = source.has(ADAPTER_CONFIG)
        return not (is_mended or is_ours_to_read or has_other_files or has_bare_index or would_attach_an_adapter)

    def _from_folder(self, **options: Any) -> tuple[Any, load_report.Report]:
        source = self._source
        if source.gguf:  # Always expanded: to stay packed it would fetch kernels, which are code, from the Hub.
            options |= {"gguf_file": source.gguf, "quantization_config": GgufConfig(dequantize=True)}
            options["config"] = copy.deepcopy(self._config)  # Reading it from the file again would take seconds.
        with _reading_without_mmap(), _explaining_dcp_errors(source):
            return _from_pretrained(
                self._auto_class,
                source.folder,
                trust_remote_code=self._trusted,
                **options,
            )

    def _from_state_dict(self, state: dict[str, Any], packed: bool, **options: Any) -> tuple[Any, load_report.Report]:
        # The skeleton's config is the one for its class, which may be only the text part of config.json.
        config = copy.deepcopy(self._skeleton.config)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        if packed:
            config.quantization_config = quantization.settings_of(self._config)
        return _from_pretrained(type(self._skeleton), None, config=config, state_dict=state, **options)

    def _generation_config(self) -> Any:
        folder = self._source.folder
        with suppress(OSError):
            return GenerationConfig.from_pretrained(folder)
        return GenerationConfig.from_model_config(self._source.table("config.json"))

    def _review(self, report: load_report.Report) -> list[str]:
        suspect_code = not self._trusted and hf_config.has_own_code(self._config)
        return [*self.notices, *load_report.review(report, self._source.name, self.state, suspect_code)]


def _from_pretrained(model_class: Any, folder: Any, **options: Any) -> tuple[Any, load_report.Report]:
    # Weights of the wrong size then come back by name, and the review refuses them.
    model, report = model_class.from_pretrained(
        folder, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    return model, report


@contextmanager
def _explaining_dcp_errors(source: Source) -> Iterator[None]:
    """torch raises a BaseException for a distributed checkpoint that does not fit, which no other handler catches."""
    try:
        yield
    except CheckpointException as error:
        (first, _), *_ = error.failures.values()
        cause = f"The weights of {source.name} cannot be loaded: {summarize(first)}"
        raise BadInput(cause, "Check that every rank's files are there, and that config.json is theirs.") from error


@contextmanager
def _reading_without_mmap() -> Iterator[None]:
    """Make transformers read each tensor into memory of its own.

    By default a weight on the CPU stays a view of its file, so a file that is overwritten would change the running
    model. transformers' own `disable_mmap` holds each file in memory twice, and does nothing for pytorch_model.bin.
    """
    safe_open, load_state_dict = modeling_utils.safe_open, modeling_utils.load_state_dict

    def open_for_pread(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    def load_copies(*args: Any, **options: Any) -> Any:
        return {name: tensor.clone() for name, tensor in load_state_dict(*args, **options).items()}

    modeling_utils.safe_open, modeling_utils.load_state_dict = open_for_pread, load_copies
    try:
        yield
    finally:
        modeling_utils.safe_open, modeling_utils.load_state_dict = safe_open, load_state_dict
