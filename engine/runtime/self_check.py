"""Whether the static loop gives a model's own tokens: first from its config, then by trying."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.runtime.kv_cache import UnsupportedModel
from tpuchat.engine.runtime.model_runner import StaticDecoder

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
_PROBE_TOKENS = 12


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE changes its frequencies, making all that is cached stale."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return int(settings["original_max_position_embeddings"])
    return None


def check_config(model: Any, context: int) -> None:
    if "cache" not in inspect.signature(model.forward).parameters:
        raise UnsupportedModel("it does not take transformers' standard cache")
    if (switch := rope_switch(model.config)) and context > switch:
        raise UnsupportedModel(f"its positions are rescaled past {switch} tokens (--context {switch} avoids that)")
    for name, neutral in _ONLY_IN_GENERATE.items():
        if (getattr(model.generation_config, name, None) or neutral) != neutral:
            raise UnsupportedModel(f"its generation config sets {name}")


class Probe:
    """A few tokens, fed plainly and through the loop, with a detour that the loop must rewind without trace."""

    def __init__(self, model: Any) -> None:
        self._model = model
        vocabulary = model.config.get_text_config().vocab_size
        self.ids = [(97 + 31 * index) % vocabulary for index in range(_PROBE_TOKENS)]
        # This looks for wrong masks, positions and state, which are gross. A TPU rounds even float32 to 16 bits.
        exact = model.dtype == torch.float32 and model.device.type == "cpu"
        self.tolerance = 0.01 if exact else 0.25
        self._expected = torch.empty(0)
        self._script: list[int] = []
        self._seen: list[Tensor] = []

    def run_plainly(self, cache: Any) -> None:
        ids = torch.tensor([self.ids]).to(self._model.device)
        self._expected = self._model(input_ids=ids, cache=cache, use_cache=True).logits.cpu()[0, -3:].float()

    def error_of(self, decoder: StaticDecoder) -> float:
        decoder.run([*self.ids[:5], *self.ids[:3]], 5, self)
        self._seen, self._script = [], self.ids[-2:]
        decoder.run(self.ids[:-2], 5, self)
        decoder.cache.rewind(0)
        expected, seen = (x - x.mean(-1, keepdim=True) for x in (self._expected, torch.stack(self._seen)))
        # The median forgives one step at which rounding sent a token to another expert.
        return float(((seen - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).median())

    def prefilling(self, done: int, total: int) -> bool:
        return True

    def choose(self, logits: Tensor, own: Tensor | None = None) -> int | None:
        self._seen.append(logits.cpu())
        return self._script.pop(0) if self._script else None
