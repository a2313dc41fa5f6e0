"""Whether the static loop can serve a model, as far as that shows without running it, and how it has to be called."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tpuchat.engine.generation import custom_generate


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
    if custom_generate.is_installed(model):
        raise UnsupportedModel("it brings a generate() of its own, whose reply comes all at once")
    if "cache" not in inspect.signature(model.forward).parameters:
        raise UnsupportedModel("it does not take transformers' standard cache")
    if (switch := rope_switch(model.config)) and context > switch:
        raise UnsupportedModel(f"its positions are rescaled past {switch} tokens (--context {switch} avoids that)")
    if model.generation_config.guidance_scale not in (None, 1):
        raise UnsupportedModel("its generation config sets guidance_scale, which runs the model twice for each token")


def freeze_rope(model: Any) -> None:
    """Stop dynamic RoPE and LongRoPE from checking the position at each step, which cannot be traced.

    They change their frequencies only past a length that `require_supported` and the planner keep the context within.
    """

    def frozen(kind: str) -> str:
        return "default" if "dynamic" in kind or kind == "longrope" else kind

    for module in model.modules():
        if isinstance(kinds := vars(module).get("rope_type"), dict):
            module.rope_type = {layer_type: frozen(kind) for layer_type, kind in kinds.items()}
        elif isinstance(kinds, str):
            module.rope_type = frozen(kinds)


def position_arguments(model: Any) -> Callable[[Tensor], dict[str, Tensor]]:
    """Return a function from positions [tokens] to the arguments by which generate() would tell the model of them."""
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    return lambda positions: {"position_ids": positions[None]} if takes_positions else {}
