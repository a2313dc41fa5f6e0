"""Finding the decoder layers of any transformers model."""

from typing import Any

from torch import nn


def decoder_layers(model: Any) -> nn.ModuleList | None:
    """The first list of modules in the decoder that is as long as the config's number of layers."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == count), None)
