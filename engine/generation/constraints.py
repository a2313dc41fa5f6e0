"""The settings of a model's generation config that ban or favour tokens, such as `suppress_tokens`.

They are applied by transformers' own logits processors, in the order in which generate() applies them. The
sampler applies the repetition penalty afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor

Constrain = Callable[[list[int], Tensor], Tensor]  # Takes the tokens so far and the logits, and returns new logits.


class Constraints:
    def __init__(self, generation_config: Any) -> None:
        self._config = generation_config
        self.suppressed_ids: list[int] = list(generation_config.suppress_tokens or ())

    @property
    def need_the_host(self) -> bool:
        """The device's sampler can ban a fixed set of tokens, but nothing that depends on the text so far."""
        processors = self._processors(prompt_length=1, eos_ids=[0])
        return any(not isinstance(one, hf.SuppressTokensLogitsProcessor) for one in processors)

    def for_reply(self, prompt_length: int, eos_ids: list[int]) -> Constrain:
        processors = self._processors(prompt_length, eos_ids)

        def constrain(ids: list[int], logits: Tensor) -> Tensor:
            return processors(torch.tensor([ids]), logits.cpu()[None])[0] if processors else logits

        return constrain

    def _processors(self, prompt_length: int, eos_ids: list[int]) -> Any:
        config, processors = self._config, hf.LogitsProcessorList()
        if config.sequence_bias:
            processors.append(hf.SequenceBiasLogitsProcessor(config.sequence_bias))
        if config.no_repeat_ngram_size:
            processors.append(hf.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        if config.bad_words_ids:
            processors.append(hf.NoBadWordsLogitsProcessor(config.bad_words_ids, eos_ids or None))
        if eos_ids and (config.min_new_tokens or config.min_length):
            shortest = prompt_length + config.min_new_tokens if config.min_new_tokens else config.min_length
            processors.append(hf.MinLengthLogitsProcessor(shortest, eos_ids))
        if config.forced_bos_token_id is not None:
            processors.append(hf.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
        if eos_ids and (decay := config.exponential_decay_length_penalty):
            processors.append(hf.ExponentialDecayLengthPenalty(decay, eos_ids, prompt_length))
        if self.suppressed_ids:
            processors.append(hf.SuppressTokensLogitsProcessor(self.suppressed_ids))
        if config.begin_suppress_tokens:
            starts_with_forced_bos = prompt_length == 1 and config.forced_bos_token_id is not None
            first = prompt_length + 1 if starts_with_forced_bos else prompt_length
            processors.append(hf.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, first))
        return processors
