"""Changes a base model's embedding and output layer as an adapter needs them."""

from typing import Any

import torch
from torch import nn


@torch.no_grad()
def resize(model: Any, vocabulary: int) -> None:
    """Resize both layers. New tokens get the mean of the others, as in transformers, but without its random noise."""
    rows = model.get_input_embeddings().weight.shape[0]
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            weight[rows:] = weight[:rows].mean(0, dtype=torch.float32)


def are_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def untie(model: Any, head: nn.Module) -> None:
    """Give the output layer a weight of its own, and record that in the config."""
    head.weight = nn.Parameter(head.get_parameter("weight").detach().clone(), requires_grad=False)
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
