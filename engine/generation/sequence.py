"""The state of one reply: its tokens, its text, and the rules that end it."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from tpuchat.engine.failures import failing_alone
from tpuchat.engine.generation.host_sampler import HostSampler
from tpuchat.engine.generation.outputs import PromptRead, StepOutput
from tpuchat.engine.generation.request import PreparedRequest
from tpuchat.engine.generation.sampling import Sample
from tpuchat.engine.generation.watermark import WatermarkSampler
from tpuchat.engine.text.text_stream import TextStream
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Phase, Progress, Snapshot, Token
from tpuchat.protocol.records import Alternative, Beam, Compile, FinishReason, Loaded, Reply, Timings, TokenLogprobs

Record = Progress | Snapshot | Token  # What clients are told as a reply grows.


class Sequence:
    """The tokens and text of one reply.

    Every rank of a group keeps its own, so they all see the reply end at the same token without being told.
    """

    def __init__(self, prepared: PreparedRequest, loaded: Loaded, vocabulary: Vocabulary) -> None:
        self.request, self.prompt, self.vocabulary = prepared.request, prepared.prompt, vocabulary
        self.sampling = self.request.sampling
        self.ids = self.prompt.ids + self.request.start.ids  # The tokens that were given, then those sampled so far.
        self.eos_ids = self.prompt.eos_ids(vocabulary)
        self.context = loaded.setup.context
        self.max_tokens = min(self.sampling.max_new_tokens or self.context, self.context - len(self.ids))
        self.finish_reason: FinishReason | None = None
        self.cancelled = False  # Once this is set, the decoder launches no more steps.
        self.beams: list[Beam] = []
        self.drafted_tokens = self.accepted_tokens = 0
        self.waited_s: float | None = None  # How long the host waited for the device, after the first token.
        self.reply = Reply(
            prompt_token_ids=self.prompt.ids,
            forced_tokens=len(self.request.start.ids),
            dropped_messages=self.prompt.dropped_messages,
            notices=list(prepared.notices),
            sampling=self.sampling,
            templating=self.request.templating,
            thinking=prepared.thinking,
            continues=bool(self.prompt.prefill),
            setup=loaded.setup,
        )
        self._loaded = loaded
        self._processors = prepared.new_logits_processors(vocabulary)
        self._given_tokens = len(self.ids)
        self._text = self.new_text_stream()
        self._has_started = False
        self._last_token_at = time.perf_counter()
        self._first_token_s = 0.0

    @property
    def sampled_tokens(self) -> int:
        return len(self.ids) - self._given_tokens

    @property
    def needs_host_sampler(self) -> bool:
        """Whether this reply has penalties, a bias, a schema or a watermark, which only the host's sampler applies."""
        return bool(self._processors) or self.sampling.watermark != "off"

    def new_text_stream(self) -> TextStream:
        return TextStream(self.vocabulary.tokenizer, self.prompt, self.eos_ids, self.sampling.stop)

    def new_host_sampler(self) -> HostSampler:
        if self.sampling.watermark == "off":
            sampler = HostSampler(self.sampling, self.ids, self.request.logprobs)
        else:
            sampler = WatermarkSampler(self.sampling, self.ids, self.request.logprobs, self.request.watermark_keys)
        sampler.processors = self._processors
        return sampler

    def advance(self, outputs: Iterable[StepOutput]) -> list[Record]:
        """Take in what one step made, up to the token that ends the reply."""
        records: list[Record] = []
        for output in outputs:
            match output:
                case PromptRead():
                    records += self._start(cached_tokens=output.tokens) if not self._has_started else []
                    records.append(Progress(Phase.PREFILL, "Reading the prompt", output.tokens, self._given_tokens))
                case Sample():
                    records += self._append(output)
                case Progress():
                    records.append(output)
            if self.finish_reason:
                break
        return records

    def final_snapshot(self, compiles: list[Compile], compile_s: float) -> Snapshot:
        """The finished reply, with the text that was held back and the timings."""
        rest = self._text.finish(cancelled=self.finish_reason == "cancelled")
        reply = replace(
            self.reply,
            text=self.reply.text + rest.answer,
            reasoning=self.reply.reasoning + rest.reasoning,
            # The parser also closes an unfinished call at the end. That call counts only if the model ended its turn.
            tool_calls=self._text.tool_calls if self.finish_reason == "eos" else self.reply.tool_calls,
            finish_reason="stop" if self._text.met_stop_string else self.finish_reason,
            compiles=compiles,
            timings=self._timings(compile_s),
        )
        if self.beams:
            reply = replace(reply.as_beam(self.beams[0]), beams=self.beams)
        notices = [*reply.notices, *self._text.notices(), *self._notices_of_ending(reply.token_ids)]
        if len(reply.tool_calls) < len(self._text.tool_calls):
            notices.append("The reply was cut short inside a tool call, so that call is left out.")
        if self.request.schema_json and reply.finish_reason not in ("eos", "cancelled"):
            notices.append("The reply was cut short, so its JSON may be incomplete.")
        return Snapshot(self.request.id, replace(reply, notices=notices))

    def _notices_of_ending(self, token_ids: list[int]) -> list[str]:
        if not token_ids or token_ids[-1] != self.prompt.end_of_turn_id:
            return []
        token = self.vocabulary.text_of(token_ids[-1]).strip()
        return [
            f"The reply ended at {token}, which ends the chat template's turns. generate() would not stop there, "
            f"since no file of the model calls it EOS. Add {token_ids[-1]} to eos_token_id in generation_config.json."
        ]

    def _start(self, cached_tokens: int) -> list[Record]:
        """Announce the reply, and the tokens that it was asked to begin with."""
        self._has_started, self.reply.cached_tokens = True, cached_tokens
        self._last_token_at = time.perf_counter()  # A wait for a compile is not part of the prefill.
        start = self.request.start
        records: list[Record] = [Snapshot(self.request.id, _with_own_lists(self.reply))]
        for index, token in enumerate(start.ids):
            records.append(self._add_to_reply(token, 0.0, start.logprobs[index] if start.logprobs else None))
        return records

    def _append(self, sample: Sample) -> list[Record]:
        records: list[Record] = []
        if not self.sampled_tokens:
            self._first_token_s = time.time() - self.request.sent_at
            records.append(Progress(Phase.DECODE, "Writing"))
        now = time.perf_counter()
        records.append(self._add_to_reply(sample.token, now - self._last_token_at, self._with_text(sample)))
        self._last_token_at = now
        self.ids.append(sample.token)
        self.finish_reason = self._reason_to_stop()
        return records

    def _add_to_reply(self, token_id: int, seconds: float, logprobs: TokenLogprobs | None) -> Token:
        with failing_alone("Turning the reply into text"):
            text = self._text.feed(token_id)
        new_calls = self._text.tool_calls[len(self.reply.tool_calls) :]
        token = Token(self.request.id, token_id, text.answer, text.reasoning, round(seconds, 5), logprobs, new_calls)
        token.add_to(self.reply)
        return token

    def _reason_to_stop(self) -> FinishReason | None:
        if self.ids[-1] in self.eos_ids:
            return "eos"
        if self._text.met_stop_string:
            return "stop"
        if self.sampled_tokens == self.sampling.max_new_tokens:
            return "length"
        return "context" if len(self.ids) >= self.context else None

    def _with_text(self, sample: Sample) -> TokenLogprobs | None:
        if sample.logprobs is None:
            return None
        text_of, (logprob, entropy, top) = self.vocabulary.text_of, sample.logprobs
        alternatives = [Alternative(id, its_logprob, text_of(id)) for id, its_logprob in top]
        return TokenLogprobs(sample.token, logprob, text_of(sample.token), entropy, alternatives)

    def _timings(self, compile_s: float) -> Timings:
        timings = Timings(compile_s, drafted_tokens=self.drafted_tokens, accepted_tokens=self.accepted_tokens)
        if self.beams:  # All of their tokens arrive together, at the end.
            timings.first_token_s = round(time.time() - self.request.sent_at, 4)
            search_s = time.perf_counter() - self._last_token_at
            timings.decode_tokens_per_s = round(len(self.beams[0].token_ids) / search_s, 2)
        elif seconds := self.reply.token_seconds[len(self.request.start.ids) :]:
            timings.first_token_s, timings.prefill_s = round(self._first_token_s, 4), seconds[0]
            decoded_tokens, decode_s = len(seconds) - 1, sum(seconds[1:])
            if decode_s:
                timings.decode_tokens_per_s = round(decoded_tokens / decode_s, 2)
            if decode_s and self.waited_s is not None:
                timings.host_s_per_token = round(max(decode_s - self.waited_s, 0) / decoded_tokens, 6)
            if decode_s and (bandwidth := self._loaded.hardware.bytes_per_second):
                step_bytes = self._loaded.bytes_read_by_a_step(self._given_tokens + len(seconds) / 2)
                steps = decoded_tokens - self.accepted_tokens
                timings.bandwidth_share = round(steps * step_bytes / decode_s / bandwidth, 4)
        return timings


def _with_own_lists(reply: Reply) -> Reply:
    """A copy of a reply that has no tokens yet, which whoever receives it can add the tokens to."""
    return replace(reply, token_ids=[], token_seconds=[], logprobs=[], tool_calls=[])
