"""Plain `generate()`, for a model that the static loop cannot serve. The driver still chooses each token."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.runtime.model_runner import Drafts, Driver


class _Ended(Exception):
    pass


def generate(model: Any, prompt: list[int], context: int, driver: Driver) -> Drafts:
    own: list[Tensor] = []

    def keep_logits(_: Any, __: Any, output: Any) -> None:
        own[:] = [output.logits[0, -1].clone()]

    def impose_choice(_: Tensor, scores: Tensor) -> Tensor:
        token = driver.choose(scores[0], own[0])
        if token is None:
            raise _Ended
        certain = torch.full(scores.shape, -torch.inf)
        certain[0, token] = 0
        return certain.to(scores.device)

    if driver.prefilling(0, len(prompt)):
        ids = torch.tensor([prompt])
        with suppress(_Ended), model.register_forward_hook(keep_logits):
            model.generate(
                input_ids=ids.to(model.device),
                attention_mask=torch.ones_like(ids).to(model.device),
                logits_processor=[impose_choice],
                max_new_tokens=context - len(prompt),
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                repetition_penalty=1.0,  # The driver's sampler applies it.
                stop_strings=None,
                disable_compile=True,
            )
    return Drafts()
