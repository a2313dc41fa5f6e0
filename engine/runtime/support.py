"""What can be told from a model's config about whether the static loop can serve it."""

import inspect
from typing import Any

# Settings of generation_config.json that change tokens and that only generate() applies, with their neutral values.
_ONLY_IN_GENERATE = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "suppress_tokens": None,
}


class UnsupportedModel(Exception):
    """Why the static loop cannot serve a model. The message completes "Using plain generate(), because"."""


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE changes its frequencies, which makes every cached key stale."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return int(settings["original_max_position_embeddings"])
    return None


def require_supported(model: Any, context: int) -> None:
    if "cache" not in inspect.signature(model.forward).parameters:
        raise UnsupportedModel("it does not take transformers' standard cache")
    if (switch := rope_switch(model.config)) and context > switch:
        raise UnsupportedModel(f"its positions are rescaled past {switch} tokens (--context {switch} avoids that)")
    for name, neutral in _ONLY_IN_GENERATE.items():
        if (getattr(model.generation_config, name, None) or neutral) != neutral:
            raise UnsupportedModel(f"its generation config sets {name}")
