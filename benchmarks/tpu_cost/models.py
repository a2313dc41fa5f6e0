"""Models at full size but with no weights, and the fewest bytes that decoding with one could read."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tpuchat.engine.sharding import memory
from tpuchat.engine.sharding.model_spec import ModelSpec

_BFLOAT16_BYTES = 2


def on_meta_device(name: str, layers: int | None = None) -> Any:
    """Build a model from its config. With `layers`, keep only that many."""
    config = AutoConfig.from_pretrained(name)
    if layers:
        text_config = config.get_text_config()
        text_config.num_hidden_layers = layers
        if layer_types := vars(text_config).get("layer_types"):
            text_config.layer_types = layer_types[:layers]
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def roofline_bytes(model: Any, cached_tokens: int) -> int:
    """The weights that one token uses and the cache that is in use, each read once."""
    spec = ModelSpec.from_model(model, "", "", "bfloat16", widened=False)
    # A step reads one row of the embedding, unless that is the output layer too.
    unread: int = 0 if spec.tied else model.get_input_embeddings().weight.numel()
    cache_bytes = memory.cache_bytes(spec, {}, ranks=1, tokens=cached_tokens)
    return (spec.active_parameters - unread) * _BFLOAT16_BYTES + cache_bytes
