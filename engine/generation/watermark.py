"""transformers' watermarks and their detectors. They run on the host, since their random tables differ by device."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import SynthIDTextWatermarkingConfig, WatermarkDetector, WatermarkingConfig

from tpuchat.engine.generation.host_sampler import HostSampler
from tpuchat.engine.generation.sampling import draw_sorted
from tpuchat.errors import BadInput
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.queries import Detection

PUBLIC_KEYS = (15485863, 71, 293, 587, 1021, 1619, 2389, 3301, 4447)  # The first is transformers' default for green.
Z_THRESHOLD = 3.0
_NGRAM = 5


def configure(method: str, keys: Sequence[int]) -> Any:
    keys = keys or PUBLIC_KEYS
    if method == "green":
        return WatermarkingConfig(hashing_key=keys[0])
    return SynthIDTextWatermarkingConfig(ngram_len=_NGRAM, keys=list(keys))


class WatermarkSampler(HostSampler):
    """Applies the watermark after every other sampling setting, as generate() does."""

    def __init__(self, settings: Sampling, prompt: list[int], alternatives: int | None, keys: Sequence[int]) -> None:
        super().__init__(settings, prompt, alternatives)
        self._config = configure(settings.watermark, keys)
        self._processor: Any = None  # Made from the first logits, which give the size of the vocabulary.
        self._recent_ids = prompt[-_NGRAM:]

    def _pick(self, scores: Tensor) -> int:
        if self._settings.temperature:
            weights, ids = self._candidates(scores)
            filtered = torch.full_like(scores, -math.inf).index_put((ids,), weights.log())
            probabilities, ids = self._marked(filtered).softmax(0).sort(descending=True)
            token = int(ids[draw_sorted(probabilities, self._next_uniform())])
        else:
            token = super()._pick(self._marked(scores))
        self._recent_ids = [*self._recent_ids, token][-_NGRAM:]
        return token

    def _marked(self, scores: Tensor) -> Tensor:
        self._processor = self._processor or self._config.construct_processor(len(scores), "cpu")
        marked: Tensor = self._processor(torch.tensor([self._recent_ids]), scores[None])[0]
        return marked


def detect(method: str, keys: Sequence[int], ids: list[int], model_config: Any) -> Detection:
    """Score `ids` for a watermark. A repeated n-gram counts once, or a loop in unmarked text would pass for a mark."""
    if len(ids) < _NGRAM:
        raise BadInput(f"{len(ids)} tokens are too few to score.", "A mark shows in about 100 tokens or more.")
    config, tokens = configure(method, keys), torch.tensor([ids])
    text_config = model_config.get_text_config()
    if method == "green":
        # The detector drops a leading BOS, which these ids never have, and fails for a model that has none.
        without_bos = SimpleNamespace(vocab_size=text_config.vocab_size, bos_token_id=-1, is_encoder_decoder=False)
        detector = WatermarkDetector(without_bos, "cpu", config, ignore_repeated_ngrams=True)
        found = detector(tokens, return_dict=True)
        blank = torch.zeros(1, text_config.vocab_size)
        marks = [float(detector.processor(tokens[:, :place], blank)[0, ids[place]] > 0) for place in range(1, len(ids))]
        scored, score, z = int(found.num_tokens_scored[0]), float(found.green_fraction[0]), float(found.z_score[0])
        return Detection(method, scored, score, config.greenlist_ratio, z, z > Z_THRESHOLD, [None, *marks])
    processor = config.construct_processor(text_config.vocab_size, "cpu")
    g_values, fresh = (
        processor.compute_g_values(tokens)[0].float(),
        processor.compute_context_repetition_mask(tokens)[0],
    )
    score = float(g_values[fresh].mean())
    z = (score - 0.5) * 2 * math.sqrt(g_values[fresh].numel())  # Unmarked g-values are tosses of a fair coin.
    means = [mean if counts else None for mean, counts in zip(g_values.mean(1).tolist(), fresh.tolist(), strict=True)]
    return Detection(method, int(fresh.sum()), score, 0.5, z, z > Z_THRESHOLD, [*[None] * (_NGRAM - 1), *means])
