"""One reply on rank 0: it chooses each token, turns it into text, and decides when to stop."""

import time

from msgspec.structs import replace
from torch import Tensor

from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.generation.request import Opening
from tpuchat.engine.generation.sampling import Logprobs, Sampler
from tpuchat.engine.runtime.compile_log import CompileLog, Emit
from tpuchat.engine.runtime.model_runner import Drafts
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Progress, Token
from tpuchat.protocol.records import Alternative, FinishReason, Loaded, Reply, Timings, TokenLogprobs

STOP = -1  # Shared with the other ranks in place of a token.


class FollowingDriver:
    """What every rank but 0 does during a reply."""

    def __init__(self, group: ControlGroup) -> None:
        self._group = group

    def prefilling(self, done: int, total: int) -> bool:
        return self._group.share_number(0) != STOP

    def choose(self, logits: Tensor, own: Tensor | None = None) -> int | None:
        token = self._group.share_number(0)
        return None if token == STOP else token


class LeadingDriver:
    def __init__(
        self, stream: ReplyStream, opening: Opening, loaded: Loaded, sampler: Sampler, group: ControlGroup, emit: Emit
    ) -> None:
        self._live, self._loaded, self._sampler, self._group, self._emit = stream, loaded, sampler, group, emit
        self._reply, self._vocabulary = opening.reply, opening.vocabulary
        self._prompt_length = len(opening.ids)
        self._transcriber = opening.transcriber()
        self._finish_reason: FinishReason = "cancelled"
        self.failure: Failure | None = None
        self._announced = False
        self._last_moment = time.perf_counter()
        self._first_token_at = 0.0

    def prefilling(self, done: int, total: int) -> bool:
        if not self._announced:
            self._announce(cached_tokens=done)
        self._emit(Progress("Reading the prompt", done, total))
        return self._group.share_number(STOP if self._live.cancelled else 0) != STOP

    def choose(self, logits: Tensor, own: Tensor | None = None) -> int | None:
        try:
            token, odds = self._sampler.choose(logits, own)
        except Failure as failure:
            self.failure = failure
            self._group.share_number(STOP)
            return None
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

    def finish(self, drafts: Drafts, compiles: CompileLog) -> Reply:
        reply, sent_at = self._reply, self._live.request.sent_at
        parts = self._transcriber.finish(cancelled=self._finish_reason == "cancelled")
        return replace(
            reply,
            text=reply.text + parts.answer,
            reasoning=reply.reasoning + parts.reasoning,
            finish_reason="stop" if self._transcriber.met_stop_string else self._finish_reason,
            compiles=compiles.since(sent_at),
            timings=self._timings(drafts, compiles.seconds_since(sent_at)),
        )

    def _announce(self, cached_tokens: int) -> None:
        self._announced = True
        self._reply.cached_tokens = cached_tokens
        self._live.begin(self._reply)
        request = self._live.request
        for place, token in enumerate(request.start.ids):
            self._append(token, 0.0, request.start.logprobs[place] if request.start.logprobs else None)

    def _append(self, token: int, seconds: float, odds: TokenLogprobs | None) -> None:
        parts = self._transcriber.feed(token)
        self._live.add(Token(self._live.request.id, token, parts.answer, parts.reasoning, round(seconds, 5), odds))

    def _reason_to_stop(self, token: int) -> FinishReason | None:
        reply = self._reply
        if token in self._vocabulary.eos_ids:
            return "eos"
        if self._transcriber.met_stop_string:
            return "stop"
        if len(reply.token_ids) - len(self._live.request.start.ids) == reply.sampling.max_new_tokens:
            return "length"
        if len(reply.prompt_token_ids) + len(reply.token_ids) >= self._loaded.setup.context:
            return "context"
        return "cancelled" if self._live.cancelled else None

    def _describe(self, token: int, odds: Logprobs) -> TokenLogprobs:
        text_of = self._vocabulary.text_of
        top = [Alternative(id, logprob, text_of(id)) for id, logprob in odds.top]
        return TokenLogprobs(token, odds.logprob, text_of(token), odds.entropy, top)

    def _timings(self, drafts: Drafts, compile_s: float) -> Timings:
        request = self._live.request
        timings = Timings(compile_s, drafted_tokens=drafts.drafted, accepted_tokens=drafts.accepted)
        seconds = self._reply.token_seconds[len(request.start.ids) :]
        if seconds:
            timings.prefill_s = seconds[0]
            timings.first_token_s = round(self._first_token_at - request.sent_at, 4)
        if decoding := sum(seconds[1:]):
            timings.decode_tokens_per_s = round((len(seconds) - 1) / decoding, 2)
            if bandwidth := self._loaded.hardware.bytes_per_second:
                step_bytes = self._loaded.bytes_read_by_a_step(self._prompt_length + len(seconds) / 2)
                steps = len(seconds) - 1 - drafts.accepted
                timings.bandwidth_share = round(steps * step_bytes / decoding / bandwidth, 4)
        return timings
