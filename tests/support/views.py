"""Score, activations and attention, against what plain transformers gives."""

import torch

from tpuchat.engine.inspect.activations import layers_of
from tpuchat.engine.runtime.support import position_arguments
from tpuchat.protocol.queries import (
    Activations,
    Attention,
    MeasureActivations,
    MeasureAttention,
    ScoreWindows,
    Window,
    WindowScore,
)


def whole(ids):
    return ScoreWindows([Window(ids, list(range(1, len(ids))))], pad_to=len(ids))


def losses(model, ids):
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, : len(ids) - 1]
    return torch.nn.functional.cross_entropy(logits.detach().float(), torch.tensor(ids[1:]), reduction="none")


def layer_outputs(model, ids):
    """Hooks are needed, since the last of `hidden_states` has been through the final norm."""
    outputs = []
    hooks = [
        layer.register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple | list) else out))
        for layer in layers_of(model)
    ]
    model(input_ids=torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return [output.detach()[:, -len(ids) :] if output.ndim == 3 else output.detach() for output in outputs]


def attention_rows(model, ids):
    """[heads, tokens] for each layer that has attention, from the whole matrices of one eager pass."""
    config = model.config.get_text_config()
    implementation, config._attn_implementation = config._attn_implementation, "eager"
    positions = position_arguments(model)(torch.arange(len(ids)))
    output = model(input_ids=torch.tensor([ids]), use_cache=False, output_attentions=True, **positions)
    config._attn_implementation = implementation
    matrices = [one for one in getattr(output, "attentions", None) or () if one is not None and one.ndim == 4]
    matrices = [one for one in matrices if one.shape[2] >= len(ids)]  # MiniMax also returns its recurrent states.
    return [one[0, :, len(ids) - 1, : len(ids)].detach() for one in matrices]


def largest_errors(model, ids, score, activations, attention):
    """How far each answer is from `model`'s. `attention` is that of the last head, or None if there was none."""
    outputs, rows = layer_outputs(model, ids), attention_rows(model, ids)
    expected = losses(model, ids)
    errors = {"score": ((torch.tensor(score.losses) - expected).abs() / expected.std(correction=0).clamp(min=1)).max()}
    for layer, output in zip(activations.layers, outputs, strict=True):
        errors[f"max {layer.layer}"] = abs(layer.max / output.abs().max() - 1)
        if output.ndim == 3:
            errors[f"norm {layer.layer}"] = abs(layer.norm / output.norm(dim=-1).mean() - 1)
    assert len(attention.layers if attention else ()) == len(rows)
    if rows:
        mean = torch.stack([row[attention.heads - 1] for row in rows]).mean(0)
        errors["attention"] = (torch.tensor(attention.weights) - mean).abs().max()
    return {name: float(error.nan_to_num(torch.inf)) for name, error in errors.items()}


async def assert_views_are_transformers(chat, model, ids):
    """Ask a running engine for all three."""
    [score] = await chat.client.ask(whole(ids), list[WindowScore])
    activations = await chat.client.ask(MeasureActivations(ids), Activations)
    heads = model.config.num_attention_heads
    attention = await chat.client.ask(MeasureAttention(ids, head=heads - 1), Attention)
    assert (attention.heads, activations.first_non_finite) == (heads, None)
    errors = largest_errors(model, ids, score, activations, attention)
    assert max(errors.values()) < 1e-3, errors
