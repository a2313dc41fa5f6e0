"""Loads a model's config, picks its class and builds it without weights, explaining any error in plain words."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tpuchat.catalog import gguf, tensors
from tpuchat.catalog.source import Source
from tpuchat.engine.loading import timm_towers
from tpuchat.errors import BadInput, pip, summarize

TRUST_IT = "Read that code, and if you trust it, give --trust-remote-code."
# The causal LM class of these types cannot read the checkpoint of the whole model, which has other names.
_NEED_VISION_TOWER = ("Emu3ForConditionalGeneration",)
_NOT_GENERATIVE = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForCTC")
_GIVE_ANOTHER = "Give a text-generation model, such as Qwen/Qwen3-0.6B."


def read_config(source: Source, trust_remote_code: bool) -> Any:
    """Return the model's transformers config. Raise BadInput if it is invalid or needs untrusted remote code."""
    if source.gguf:
        return _from_gguf(source)
    raw = source.table("config.json")
    has_code = bool(raw.get("auto_map"))
    if str(raw.get("model_type")) not in transformers.CONFIG_MAPPING and not (trust_remote_code and has_code):
        if has_code:
            raise BadInput(f"{source.name} needs Python code from its own repository.", TRUST_IT)
        cause = f"transformers {transformers.__version__} does not know the model type {raw.get('model_type')!r}"
        raise BadInput(f"{cause} of {source.name}.", _GIVE_ANOTHER)
    try:
        return AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each config class validates in its own way.
        if has_code and not trust_remote_code:
            raise _needs_own_code(source.name, error) from error
        cause = f"config.json of {source.name} is not valid: {summarize(error)}"
        raise BadInput(cause, source.repair_hint("config.json")) from error


def has_own_code(config: Any) -> bool:
    return bool(getattr(config, "auto_map", None))


def _needs_own_code(name: str, error: Exception) -> BadInput:
    cause = f"{name} needs Python code from its own repository, since transformers' own fails on its config"
    return BadInput(f"{cause}: {summarize(error, 200)}", TRUST_IT)


def missing_package(name: str, error: ImportError) -> BadInput:
    if "cannot import name" in str(error):
        cause = f"The code of {name} was written for another version of a package: {summarize(error)}"
        return BadInput(cause, "If transformers now has this model, leave out --trust-remote-code.")
    cause = f"{name} needs a package that is missing: {summarize(error)}"
    return BadInput(cause, f"Install it with: {pip('install', 'PACKAGE')}")


def other_inputs(config: Any) -> str:
    """Return what the model takes besides text, such as "images and audio", or "" if it takes only text."""
    parts = " ".join(name for name, value in vars(config).items() if name.endswith("_config") and value)
    sees = "vis" in parts or "vq_" in parts or not _is_causal_lm(config)
    return " and ".join(kind for kind, is_taken in (("images", sees), ("audio", "audio" in parts)) if is_taken)


def _is_causal_lm(config: Any) -> bool:
    own_classes = getattr(config, "auto_map", None) or {}
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_classes


def _from_gguf(source: Source) -> Any:
    tensors.read_all(source)  # This gives a clear error for a truncated or damaged file.
    try:
        return AutoConfig.from_pretrained(gguf.folder_with_head(source), gguf_file=source.gguf)
    except Exception as error:
        raise BadInput(f"transformers cannot read {source.name}: {summarize(error)}", _GIVE_ANOTHER) from error


def auto_class(config: Any, name: str, with_vision_tower: bool = False) -> Any:
    """Return the Auto class that loads this model. Raise BadInput if the model does not generate text.

    Some models that can see have a class for their text part alone. That one is taken by default.
    Without timm, this also registers a stub for the vision towers that come from it.
    """
    timm_towers.register_stub_if_timm_is_missing()
    architecture = (config.architectures or [config.model_type])[0]
    if not config.is_encoder_decoder and not architecture.endswith(_NOT_GENERATIVE):
        can_see = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if _is_causal_lm(config) and not (can_see and (with_vision_tower or architecture in _NEED_VISION_TOWER)):
            return AutoModelForCausalLM
        if can_see:
            return AutoModelForImageTextToText
    raise BadInput(f"{name} is a {architecture}, not a causal language model.", _GIVE_ANOTHER)


def skeleton(
    config: Any, name: str, dtype: torch.dtype, trust_remote_code: bool, with_vision_tower: bool = False
) -> Any:
    """Build the model on the meta device, so that it has every module and shape but uses no memory."""
    auto = auto_class(config, name, with_vision_tower)
    try:
        with torch.device("meta"):
            return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code).eval()
    except ImportError as error:
        raise missing_package(name, error) from error
    except Exception as error:
        if has_own_code(config) and not trust_remote_code:
            raise _needs_own_code(name, error) from error
        raise BadInput(
            f"{name} cannot be built from its config.json: {summarize(error)}", "Check its sizes."
        ) from error
