"""Loads a model's config, picks its class and builds it without weights, explaining any error in plain words."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tpuchat.catalog import gguf, tensors
from tpuchat.catalog.source import Source
from tpuchat.errors import BadInput, summarize

_NOT_GENERATIVE = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForCTC")
_GIVE_ANOTHER = "Give a text-generation model, such as Qwen/Qwen3-0.6B."


def read_config(source: Source, trust_remote_code: bool) -> Any:
    """Return the model's transformers config. Raise BadInput if it is invalid or needs untrusted remote code."""
    if source.gguf:
        return _from_gguf(source)
    raw = source.table("config.json")
    if raw.get("model_type") not in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in raw):
        if "auto_map" in raw:
            fix = "Read that code, and if you trust it, give --trust-remote-code."
            raise BadInput(f"{source.name} needs Python code from its own repository.", fix)
        cause = f"transformers {transformers.__version__} does not know the model type {raw.get('model_type')!r}"
        raise BadInput(f"{cause} of {source.name}.", _GIVE_ANOTHER)
    try:
        return AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each config class validates in its own way.
        cause = f"config.json of {source.name} is not valid: {summarize(error)}"
        raise BadInput(cause, source.repair_hint("config.json")) from error


def _from_gguf(source: Source) -> Any:
    tensors.read_all(source)  # This gives a clear error for a truncated or damaged file.
    try:
        return AutoConfig.from_pretrained(gguf.folder_with_head(source), gguf_file=source.gguf)
    except Exception as error:
        raise BadInput(f"transformers cannot read {source.name}: {summarize(error)}", _GIVE_ANOTHER) from error


def auto_class(config: Any, name: str) -> Any:
    """Return the Auto class that loads this model. Raise BadInput if the model does not generate text."""
    architecture = (config.architectures or [config.model_type])[0]
    if not config.is_encoder_decoder and not architecture.endswith(_NOT_GENERATIVE):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
            return AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise BadInput(f"{name} is a {architecture}, not a causal language model.", _GIVE_ANOTHER)


def skeleton(config: Any, name: str, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Build the model on the meta device, so that it has every module and shape but uses no memory."""
    auto = auto_class(config, name)
    try:
        with torch.device("meta"):
            return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code).eval()
    except Exception as error:
        raise BadInput(
            f"{name} cannot be built from its config.json: {summarize(error)}", "Check its sizes."
        ) from error
