"""One reply on rank 0: it chooses each token, turns it into text, and decides when to stop."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import asdict, replace
from torch import Tensor

from tpuchat.engine import reasoning
from tpuchat.engine.compiles import Emit
from tpuchat.engine.decoder import Drafts
from tpuchat.engine.detokenize import Detokenizer, StopStrings
from tpuchat.engine.group import Group
from tpuchat.engine.prompt import Prompter
from tpuchat.engine.replies import LiveReply
from tpuchat.engine.sampling import Odds, Sampler
from tpuchat.errors import BadInput
from tpuchat.protocol.messages import Progress, Token
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Alternative, Compile, FinishReason, Loaded, Reply, Timings, TokenOdds

STOP = -1  # Shared with the other ranks in place of a token.
_LEAST_REPLY_SHARE = 4  # Old turns make way until a reply can have a quarter of the context.


@dataclass
class Vocabulary:
    tokenizer: Any
    eos_ids: frozenset[int]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = {id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return frozenset(added | set(self.tokenizer.all_special_ids))

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        """Special tokens, but for those that mark reasoning."""
        tags = {*reasoning.TAGS, *reasoning.TAGS.values()}
        return frozenset(id for id in self.special_ids if self.text_of(id) not in tags) | self.eos_ids

    def text_of(self, token_id: int) -> str:
        text: str = self.tokenizer.decode([token_id])
        # Alone, a SentencePiece token loses the space that it starts with.
        starts_word = (self.tokenizer.convert_ids_to_tokens(token_id) or "").startswith("▁")
        return f" {text}" if starts_word and not text.startswith(" ") else text


class FollowingDriver:
    """What every rank but 0 does during a reply."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def prefilling(self, done: int, total: int) -> bool:
        return self._group.share_number(0) != STOP

    def choose(self, logits: Tensor) -> int | None:
        token = self._group.share_number(0)
        return None if token == STOP else token


class LeadingDriver:
    def __init__(
        self,
        live: LiveReply,
        loaded: Loaded,
        vocabulary: Vocabulary,
        make_sampler: Callable[[Sampling, list[int], int | None], Sampler],
        group: Group,
        emit: Emit,
    ) -> None:
        request, context = live.request, loaded.setup.context
        self._live, self._loaded, self._vocabulary, self._group, self._emit = live, loaded, vocabulary, group, emit
        sampling, notices = _effective(request.sampling, loaded.sampling)
        room = min(sampling.max_new_tokens or context, context // _LEAST_REPLY_SHARE)
        prompt = Prompter(vocabulary.tokenizer, context).build(request.turns, request.raw, room)
        self.ids, self.settled = prompt.ids + request.forced_ids, prompt.settled
        if len(self.ids) >= context:
            raise BadInput("The context is full, so this reply cannot go on.", "Raise it with /set context N.")
        if max(self.ids) >= loaded.vocabulary:  # A TPU would look it up without complaint.
            cause = f"The prompt has the token {max(self.ids)}, and the model knows only {loaded.vocabulary:,}."
            raise BadInput(cause, "Check that the tokenizer and the weights belong together.")
        self._reply = Reply(
            prompt_token_ids=prompt.ids,
            dropped_messages=prompt.dropped_messages,
            notices=notices + prompt.notices,
            sampling=sampling,
            setup=loaded.setup,
        )
        self._sampler = make_sampler(sampling, self.ids, request.logprobs)
        self._splitter, hidden_ids = _splitter(vocabulary, prompt.text, request.raw)
        self._detokenizer = Detokenizer(vocabulary.tokenizer, hidden_ids)
        self._stops = StopStrings(sampling.stop)
        self._finish_reason: FinishReason = "cancelled"
        self._announced = False
        self._last_moment = time.perf_counter()
        self._first_token_at = 0.0

    def prefilling(self, done: int, total: int) -> bool:
        if not self._announced:
            self._announce(cached_tokens=done)
        self._emit(Progress("Reading the prompt", done, total))
        return self._group.share_number(STOP if self._live.cancelled else 0) != STOP

    def choose(self, logits: Tensor) -> int | None:
        token, odds = self._sampler.choose(logits)
        if not self._first_token_at:
            self._first_token_at = time.time()
            self._emit(Progress("Writing"))
        now = time.perf_counter()
        self._append(token, now - self._last_moment, odds and self._describe(token, odds))
        self._last_moment = now
        reason = self._reason_to_stop(token)
        self._group.share_number(STOP if reason else token)
        if reason:
            self._finish_reason = reason
            return None
        return token

    def finish(self, drafts: Drafts, compiles: list[Compile]) -> Reply:
        reply = self._reply
        rest = self._detokenizer.finish(drop_half_character=self._finish_reason == "cancelled")
        parts = self._splitter.feed(self._stops.feed(rest, last=True), last=True)
        return replace(
            reply,
            text=reply.text + parts.answer,
            reasoning=reply.reasoning + parts.reasoning,
            finish_reason="stop" if self._stops.found else self._finish_reason,
            compiles=compiles,
            timings=self._timings(drafts, compiles),
        )

    def _announce(self, cached_tokens: int) -> None:
        self._announced = True
        self._reply.cached_tokens = cached_tokens
        self._live.begin(self._reply)
        request = self._live.request
        for place, token in enumerate(request.forced_ids):
            self._append(token, 0.0, request.forced_odds[place] if request.forced_odds else None)

    def _append(self, token: int, seconds: float, odds: TokenOdds | None) -> None:
        parts = self._splitter.feed(self._stops.feed(self._detokenizer.feed(token)))
        self._live.add(Token(self._live.request.id, token, parts.answer, parts.reasoning, round(seconds, 5), odds))

    def _reason_to_stop(self, token: int) -> FinishReason | None:
        reply = self._reply
        if token in self._vocabulary.eos_ids:
            return "eos"
        if self._stops.found:
            return "stop"
        if len(reply.token_ids) - len(self._live.request.forced_ids) == reply.sampling.max_new_tokens:
            return "length"
        if len(reply.prompt_token_ids) + len(reply.token_ids) >= self._loaded.setup.context:
            return "context"
        return "cancelled" if self._live.cancelled else None

    def _describe(self, token: int, odds: Odds) -> TokenOdds:
        text_of = self._vocabulary.text_of
        top = [Alternative(id, logprob, text_of(id)) for id, logprob in odds.top]
        return TokenOdds(token, odds.logprob, text_of(token), odds.entropy, top)

    def _timings(self, drafts: Drafts, compiles: list[Compile]) -> Timings:
        request, plan = self._live.request, self._loaded.plan
        timings = Timings(
            sum(one.seconds for one in compiles), drafted_tokens=drafts.drafted, accepted_tokens=drafts.accepted
        )
        seconds = self._reply.token_seconds[len(request.forced_ids) :]
        if seconds:
            timings.prefill_s = seconds[0]
            timings.first_token_s = round(self._first_token_at - request.sent_at, 4)
        if decoding := sum(seconds[1:]):
            timings.decode_tokens_per_s = round((len(seconds) - 1) / decoding, 2)
            if bandwidth := self._loaded.hardware.bytes_per_second:
                in_use = (len(self.ids) + len(seconds) / 2) / plan.context
                step_bytes = (
                    plan.weight_bytes_per_rank[0] * self._loaded.active_share + plan.cache_bytes_per_rank[0] * in_use
                )
                steps = len(seconds) - 1 - drafts.accepted
                timings.bandwidth_share = round(steps * step_bytes / decoding / bandwidth, 4)
        return timings


def _effective(wanted: Sampling, defaults: Sampling) -> tuple[Sampling, list[str]]:
    given = {name: value for name, value in asdict(wanted).items() if value not in (None, ())}
    # The seed is always a known one, so that any reply can be made again.
    sampling = replace(defaults, **{"seed": secrets.randbelow(2**32)} | given)
    if "temperature" not in given and not sampling.temperature and given.keys() & {"top_k", "top_p", "min_p"}:
        return sampling, ["This model is greedy by default, so top-k, top-p and min-p need a temperature above 0."]
    return sampling, []


def _splitter(vocabulary: Vocabulary, prompt: str, raw: bool) -> tuple[reasoning.Splitter, frozenset[int]]:
    """How to find the reasoning, and which tokens that leaves to be hidden."""
    if raw or not vocabulary.tokenizer.chat_template:
        return reasoning.AllAnswer(), vocabulary.special_ids | vocabulary.eos_ids
    if getattr(vocabulary.tokenizer, "response_template", None):
        return reasoning.TemplateSplitter(vocabulary.tokenizer, prompt), vocabulary.eos_ids
    return reasoning.TagSplitter(prompt), vocabulary.hidden_ids
