"""The logit lens: what the model would predict if it stopped after each layer."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.decoder_layers import decoder_layers
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import Failure
from tpuchat.protocol.queries import LayerGuess, Lens
from tpuchat.protocol.records import Alternative

_LENS_ALTERNATIVES = 4


def logits_by_layer(model: Any, query: Lens, backend: Backend, context: int, compiles: CompileLog) -> Tensor:
    """Return the logits [layers, vocabulary] after the ids, from a forward pass that never touches the chat's cache.

    Each layer's state is written over the last layer's output, so the model's own norm, head and scaling finish it.
    """
    layers = decoder_layers(model)
    if layers is None:
        raise Failure("The logit lens cannot find this model's layers.")
    ids = query.ids
    length = max(len(ids), len(layers))
    if backend.compiles_eager_ops:  # Pad to a power of two, to compile few lengths. No earlier token sees the padding.
        length = max(length, min(context, 2 ** math.ceil(math.log2(max(length, query.pad_to)))))
    place = torch.tensor([len(ids) - 1]).to(model.device)
    states: list[Tensor] = []

    def collect(_: Any, __: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        states.append(hidden.index_select(-2, place))
        if len(states) < len(layers):
            return None
        hidden = torch.cat([*states, hidden[..., len(layers) :, :]], -2)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    with ExitStack() as stack:
        stack.enter_context(compiles.expected_once("lens", f"{length} tokens", "The logit lens"))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(collect))
        padded = torch.tensor([ids + [0] * (length - len(ids))]).to(model.device)
        first = torch.arange(len(layers)).to(model.device)
        logits: Tensor = model(input_ids=padded, use_cache=False, logits_to_keep=first).logits.cpu()
    return logits[0, : len(layers)].float()


def guesses(logits: Tensor, chosen_id: int, vocabulary: Vocabulary) -> list[LayerGuess]:
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(_LENS_ALTERNATIVES)
    return [
        LayerGuess(
            layer,
            [Alternative(id, logprob, vocabulary.text_of(id)) for id, logprob in zip(ids, values, strict=True)],
            float(logprobs[layer, chosen_id]),
        )
        for layer, (ids, values) in enumerate(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    ]
