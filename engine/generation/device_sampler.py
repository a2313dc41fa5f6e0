"""Sampling on the device, so that a step can feed its token to the next one without the host."""

import random
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.generation import sampling, threshold_search
from tpuchat.engine.generation.sampling import SamplingParams
from tpuchat.protocol.options import MAX_ALTERNATIVES, Sampling


class DeviceSampler:
    """Holds on the device all that sampling a reply takes. One sampler serves every reply in turn."""

    def __init__(self, backend: Backend, vocabulary: int, context: int, suppressed_ids: Sequence[int] = ()) -> None:
        self.params = backend.zeros((len(SamplingParams._fields),), torch.float32)
        self.uniforms = backend.zeros((context,), torch.float32)  # The draw for the token after each position.
        self.seen = backend.zeros((vocabulary,), torch.bool)  # The tokens that the repetition penalty applies to.
        self.inputs = [self.params, self.uniforms, self.seen]
        self._suppressed: Tensor | None = None  # Most models suppress no tokens, and then no step pays for it.
        if suppressed_ids:
            self._suppressed = backend.zeros((vocabulary,), torch.bool).copy_(_mask(suppressed_ids, vocabulary))
            self.inputs.append(self._suppressed)

    def start(self, settings: Sampling, prompt: list[int], max_tokens: int) -> None:
        """Upload a reply's settings, and the random numbers for all of its tokens."""
        draws, first = random.Random(settings.seed), len(prompt) - 1
        uniforms = torch.zeros(self.uniforms.shape)
        if settings.temperature:
            uniforms[first : first + max_tokens] = torch.tensor([draws.random() for _ in range(max_tokens)])
        self.params.copy_(SamplingParams.pack(settings))
        self.uniforms.copy_(uniforms)
        self.set_seen(prompt)

    def set_seen(self, ids: list[int]) -> None:
        self.seen.copy_(_mask(ids, len(self.seen)))

    def sample(self, logits: Tensor, position: Tensor, by_sorting: bool) -> tuple[Tensor, Tensor]:
        """Sample the token after `position` from `logits`: [vocabulary]. Returns it, and the summary for the host.

        Both methods give the same token. Sorting is the plain one, and takes a TPU several times as long.
        """
        uniform = self.uniforms.gather(0, position[None])[0]
        token, summary = self._choose(logits, self.seen, uniform, by_sorting)
        self.seen.copy_(self.seen | self._one_hot(token))
        return token, summary

    def sample_draft(self, logits: Tensor, ids: Tensor, position: Tensor, by_sorting: bool) -> Tensor:
        """Sample after each of `ids` as if those up to it were the reply's. Returns a summary for each.

        logits: [tokens, vocabulary]. ids: [tokens], of which the first is at `position`. `seen` is left as it was.
        """
        uniforms = self.uniforms.gather(0, position + torch.arange(len(ids), device=ids.device))
        seen = [self.seen]
        for drafted in ids[1:].split(1):
            seen.append(seen[-1] | self._one_hot(drafted))
        choose_each = torch.vmap(partial(self._choose, by_sorting=by_sorting))
        summaries: Tensor = choose_each(logits, torch.stack(seen), uniforms)[1]
        return summaries

    def _choose(self, logits: Tensor, seen: Tensor, uniform: Tensor, by_sorting: bool) -> tuple[Tensor, Tensor]:
        params = SamplingParams.unpack(self.params)
        scores = torch.where(seen, sampling.penalize(logits, params.repetition_penalty), logits)
        if self._suppressed is not None:
            scores = scores.masked_fill(self._suppressed, -torch.inf)
        logprobs, count = sampling.log_softmax(logits), min(MAX_ALTERNATIVES, len(logits))
        if by_sorting:
            token = _sample_by_sorting(scores, params, uniform)
            top_logprobs, top_ids = logprobs.topk(count)
        else:
            token = threshold_search.sample(scores, params, uniform)
            top_logprobs, top_ids = threshold_search.top_k(logprobs, count)
        return token, sampling.pack_summary(logprobs, token, top_logprobs, top_ids)

    def _one_hot(self, token: Tensor) -> Tensor:
        return torch.arange(len(self.seen), dtype=torch.int32, device=token.device) == token.int()


def _mask(ids: Sequence[int], vocabulary: int) -> Tensor:
    mask, tokens = torch.zeros(vocabulary, dtype=torch.bool), torch.tensor(ids)
    mask[tokens[tokens < vocabulary]] = True  # Some models can read tokens that they cannot write.
    return mask


def _sample_by_sorting(scores: Tensor, params: SamplingParams, uniform: Tensor) -> Tensor:
    sorted_scores, ids = scores.sort(descending=True, stable=True)
    index = sampling.draw_sorted(sampling.filter_sorted(sorted_scores, params), uniform)
    return ids.gather(0, torch.where(params.temperature > 0, index, 0))  # A temperature of 0 takes the best.
