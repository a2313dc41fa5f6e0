"""A twin of a model: the same code and kinds of layer, made tiny and given random float32 weights, on the CPU.

A fault that is lost in the rounding of bfloat16, or that needs a chat longer than a sliding window, shows clearly in a
twin. It keeps the model's heads, so that the model's own tp_plan applies to it.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.cache_utils import get_layer_types_and_kwargs

from tpuchat.engine.decoder_layers import decoder_layers
from tpuchat.engine.runtime import tiny_config
from tpuchat.engine.runtime.tiny_config import RESERVED_IDS

log = logging.getLogger(__name__)
Build = Callable[[Any], Any]  # Makes a model from a config.

_MOST_PARAMETERS = 150_000_000
_FEWEST_LAYERS = 4  # Some models change a detail, such as leaving out RoPE, only in every fourth layer.


def build(
    config: Any, make: Build, run: Callable[[Any], Tensor], ranks: int = 1, seed: int = 0
) -> tuple[Any, Tensor] | None:
    """Return the smallest twin on which `run` succeeds, with its result, or None if there is none."""
    for narrow, shallow in ((True, True), (True, False), (False, True)):
        try:
            tiny = type(config).from_dict(tiny_config.shrunk(config.to_dict(), ranks, narrow))
            tiny = _with_fewer_layers(tiny, make) if shallow else tiny
            if _skeleton(tiny, make).num_parameters() > _MOST_PARAMETERS:
                continue
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                twin = make(tiny).float().eval().requires_grad_(False)
                _randomize(twin)
            twin.generation_config = GenerationConfig()
            return twin, run(twin)
        except Exception:  # Each config ties its sizes together in its own way.
            log.debug("No twin with narrow=%s and shallow=%s", narrow, shallow, exc_info=True)
    return None


def ordinary_ids(twin: Any, count: int) -> list[int]:
    """Random ids that are not special tokens."""
    vocabulary, generator = twin.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(min(RESERVED_IDS, vocabulary // 2), vocabulary, (count,), generator=generator).tolist()


def generated_logits(model: Any, prompt: list[int], reply: list[int]) -> Tensor:
    """The logits [1 + reply, vocabulary] that plain generate() computes after `prompt` and each token of `reply`."""
    rows: list[Tensor] = []

    def force_the_reply(_: Tensor, scores: Tensor) -> Tensor:
        rows.append(scores[0].clone())
        return nn.functional.one_hot(torch.tensor([[*reply, 0][len(rows) - 1]]), scores.shape[-1]).log()

    ids = torch.tensor([prompt])
    options = {"max_new_tokens": len(reply) + 1, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=[force_the_reply], **options)
    return torch.stack(rows)


def _with_fewer_layers(config: Any, make: Build) -> Any:
    """Keep the first layers, up to the last one that is of a new kind."""
    kinds = list(_layer_kinds(_skeleton(config, make)))
    settings, text_config = config.to_dict(), config.get_text_config()
    sharing = getattr(text_config, "num_kv_shared_layers", 0)  # The last layers, which reuse earlier keys and values.
    count = max([_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds[: len(kinds) - sharing])])
    if (count := 2 * count if sharing else count) >= len(kinds):
        return config
    if text_config is config:
        return type(config).from_dict(tiny_config.truncated(settings, count, len(kinds)))
    name = next(name for name, value in vars(config).items() if value is text_config)
    return type(config).from_dict(settings | {name: tiny_config.truncated(settings[name], count, len(kinds))})


def _layer_kinds(model: Any) -> Iterator[object]:
    text_config = model.config.get_text_config()
    cache_kinds = get_layer_types_and_kwargs(text_config)[0]
    attention_kinds = getattr(text_config, "layer_types", None) or cache_kinds
    for layer, *kinds in zip(decoder_layers(model) or (), cache_kinds, attention_kinds, strict=False):
        yield kinds, [(name, weight.shape) for name, weight in layer.named_parameters()]


def _skeleton(config: Any, make: Build) -> Any:
    with torch.device("meta"):
        return make(config)


def _randomize(twin: Any) -> None:
    """Draw weights that let every part matter. transformers starts many gates and biases at values that hide them."""
    tables = {module.weight for module in twin.modules() if isinstance(module, nn.Embedding)}
    for name, weight in twin.named_parameters():
        if not weight.is_floating_point():
            continue
        if weight.ndim < 2 or "A_log" in name:
            weight.nan_to_num_(0, 0, 0).clamp_(-4, 4).add_(torch.randn_like(weight), alpha=0.1)
            if name.endswith("q_norm.weight"):  # Some models leave the scores unscaled, which would amplify rounding.
                weight.mul_(0.25)
        else:
            weight.normal_(0, 0.5 if weight in tables else max(weight.shape[-1], 4) ** -0.5)
