"""Decoding with transformers' own generate(), for a model that the static loop cannot serve."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.generation.callback_iterator import iterate_callbacks
from tpuchat.engine.generation.outputs import LaunchedStep, PromptRead, finished_step
from tpuchat.engine.generation.sequence import Sequence


def decode(model: Any, sequence: Sequence) -> Generator[LaunchedStep, None, None]:
    """generate() runs the model and the logits processors of its config. We still sample, so that seeds hold."""
    sampler, prompt = sequence.new_host_sampler(), list(sequence.ids)
    raw_logits: list[Tensor] = []  # The latest, as they were before any logits processor.

    def keep_raw_logits(_: Any, __: Any, output: Any) -> None:
        if not raw_logits:  # With guidance, a second pass without the prompt follows.
            raw_logits.append(output.logits[0, -1].clone())

    def generate(hand_over: Callable[[LaunchedStep], None]) -> None:
        def force_our_token(_: Tensor, scores: Tensor) -> Tensor:
            sample = sampler.sample(scores[0], *raw_logits)  # None are kept if generate() calls an inner model.
            raw_logits.clear()
            hand_over(finished_step(sample))
            only_ours = torch.full(scores.shape, -torch.inf)
            only_ours[0, sample.token] = 0
            return only_ours.to(scores.device)

        with model.register_forward_hook(keep_raw_logits):
            call_generate(
                model,
                prompt,
                logits_processor=[force_our_token],
                max_new_tokens=sequence.context - len(prompt),
                num_beams=1,
                num_return_sequences=1,
                repetition_penalty=1.0,  # Our sampler applies it.
                stop_strings=None,
            )

    yield finished_step(PromptRead(0))
    with closing(iterate_callbacks(generate)) as steps:
        while not sequence.cancelled and (step := next(steps, None)):
            yield step


def call_generate(model: Any, prompt: list[int], **options: Any) -> Any:
    """Call generate() on one prompt, with neither its sampling nor its compiling."""
    ids = torch.tensor([prompt])
    inputs = {"input_ids": ids.to(model.device), "attention_mask": torch.ones_like(ids).to(model.device)}
    with torch.accelerator.device_index(model.device.index):  # Each thread has a current device of its own.
        return model.generate(**inputs, do_sample=False, disable_compile=True, **options)
