"""The loop: prefill what the cache lacks, then one step for each token, in shapes from a short declared list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tpuchat.engine.backends.base import Policy
from tpuchat.engine.generation.prompt_lookup import PromptLookup
from tpuchat.engine.runtime.kv_cache import ChatCache

EAGER_CHUNK = 256
Step = Callable[[Tensor, int, bool], tuple[Tensor, ...]]


class Shape(NamedTuple):
    kind: Literal["prefill", "decode", "verify"]
    tokens: int
    span: int

    def __str__(self) -> str:
        return f"{self.tokens} × {self.span}"


class Driver(Protocol):
    """Decides how a reply goes on. Rank 0's samples; the other ranks' wait to be told."""

    def prefilling(self, done: int, total: int) -> bool:
        """Called before each chunk, first with what the cache already held. False ends the reply."""

    def choose(self, logits: Tensor, own: Tensor | None = None) -> int | None:
        """The next token, or None to end the reply. `own`: the model's logits, where generate() has changed them."""


@dataclass
class Drafts:
    drafted: int = 0
    accepted: int = 0


class StaticDecoder:
    """Never compiles: it makes do with the shapes that have been rehearsed so far."""

    def __init__(self, model: Any, cache: ChatCache, policy: Policy, context: int) -> None:
        self.cache = cache
        self._model = model
        self._device = model.device
        self._policy = policy
        self._context = context
        self._steps: dict[Shape, Step] = {}

    def shapes(self) -> list[Shape]:
        """The first prefill and decode shapes can serve any reply. The others only make it faster."""
        chunks = sorted({min(chunk, self._context) for chunk in self._policy.padded_chunks})
        prefill = [Shape("prefill", chunk, self._context) for chunk in chunks]
        decode = [Shape("decode", 1, span) for span in self._policy.decode_spans(self._context)]
        can_draft = self._policy.draft_tokens and not self.cache.is_recurrent  # A wrong guess must be taken back.
        verify = [Shape("verify", 1 + self._policy.draft_tokens, self._context)] if can_draft else []
        return [*prefill[:1], *decode[:1], *decode[1:], *prefill[1:], *verify]

    def step(self, packed: Tensor, span: int, every_token: bool, embedded: Tensor | None = None) -> tuple[Tensor, ...]:
        """packed: [position, index of the last real token, *ids]. Returns logits, each [vocabulary]."""
        for offset in self.cache.offsets:
            offset.copy_(packed[0])
        self.cache.for_model.span = span
        keep = 0 if every_token else packed[1:2]
        tokens = {"input_ids": packed[None, 2:]} if embedded is None else {"inputs_embeds": embedded}
        output = self._model(**tokens, cache=self.cache.for_model, use_cache=True, logits_to_keep=keep)
        logits: Tensor = output.logits[0].float()
        if not every_token and logits.shape[0] > 1:  # Some models ignore logits_to_keep.
            logits = logits.index_select(0, packed[1:2])
        return tuple(row.clone() for row in logits)

    def rehearse(self, shape: Shape, step: Step) -> Tensor:
        """Run a shape once, which compiles it, past the tokens that the cache holds. From now on replies use it."""
        self.cache.rewind(self._context - shape.tokens)
        kept = len(self.cache.tokens)
        try:
            logits = self._feed([0] * shape.tokens, shape, step)[0]
        finally:
            self.cache.rewind(kept)
        self._steps[shape] = step
        return logits

    def run(self, prompt: list[int], settled: int, driver: Driver, drafting: bool = True) -> Drafts:
        logits = self._prefill(prompt, settled, driver)
        token = None if logits is None else driver.choose(logits)
        verify = next((shape for shape in self._steps if drafting and shape.kind == "verify"), None)
        drafter = PromptLookup(prompt, verify.tokens - 1) if verify else None
        while token is not None:
            if drafter and verify and len(self.cache.tokens) + verify.tokens <= self._context:
                drafter.add(token)
                if draft := drafter.propose():
                    token = self._check_draft(token, draft, verify, drafter, driver)
                    continue
            token = driver.choose(self._feed([token], self._decode_shape())[0])
        return Drafts(drafter.drafted, drafter.accepted) if drafter else Drafts()

    def _check_draft(
        self, token: int, draft: list[int], shape: Shape, drafter: PromptLookup, driver: Driver
    ) -> int | None:
        """Each token is chosen from its true logits as ever; a right guess only saves computing the next ones."""
        start = len(self.cache.tokens)
        rows = self._feed([token, *draft], shape)
        accepted = 0
        while (chosen := driver.choose(rows[accepted])) is not None and draft[accepted : accepted + 1] == [chosen]:
            drafter.add(chosen)
            accepted += 1
        drafter.score(accepted)
        self.cache.rewind(start + 1 + accepted)
        return chosen

    def _prefill(self, prompt: list[int], settled: int, driver: Driver) -> Tensor | None:
        cache, logits = self.cache, None
        cache.reuse_for(prompt)
        checkpoint = min(settled, len(prompt) - 1) if cache.is_recurrent else 0
        while (done := len(cache.tokens)) < len(prompt):
            if not driver.prefilling(done, len(prompt)):
                return None
            end = checkpoint if done < checkpoint else len(prompt)
            shape = self._prefill_shape(end - done)
            # Padding must not run past the cache, so the last chunk may start early and feed some tokens again.
            cache.rewind(start := min(done, self._context - shape.tokens))
            logits = self._feed(prompt[start : min(end, start + shape.tokens)], shape)[0]
            if len(cache.tokens) == checkpoint:
                cache.checkpoint()
        return logits

    def _prefill_shape(self, remaining: int) -> Shape:
        if remaining == 1:
            return self._decode_shape()
        if not self._policy.padded_chunks:
            tokens = min(remaining, EAGER_CHUNK)
            return Shape("prefill", tokens, len(self.cache.tokens) + tokens)
        chunks = sorted(shape for shape in self._steps if shape.kind == "prefill")
        if self.cache.is_recurrent:  # Padding would enter the state.
            return next((shape for shape in reversed(chunks) if shape.tokens <= remaining), self._decode_shape())
        return next((shape for shape in chunks if 2 * shape.tokens >= remaining), chunks[-1])

    def _decode_shape(self) -> Shape:
        needed = len(self.cache.tokens) + 1
        fitting = (shape for shape in self._steps if shape.kind == "decode" and shape.span >= needed)
        return min(fitting, default=Shape("decode", 1, needed))

    def _feed(self, ids: list[int], shape: Shape, step: Step | None = None) -> tuple[Tensor, ...]:
        packed = [len(self.cache.tokens), len(ids) - 1, *ids, *[0] * (shape.tokens - len(ids))]
        self.cache.tokens += ids
        step = step or self._steps.get(shape, self.step)
        return step(torch.tensor(packed).to(self._device), shape.span, shape.kind == "verify")
