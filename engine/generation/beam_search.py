"""Beam search, through transformers' generate(). The best beam is the reply, and the others travel with it."""

import time
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from tpuchat.engine.failures import describe
from tpuchat.engine.generation.request import Opening
from tpuchat.engine.runtime.compile_log import CompileLog, Emit
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.messages import Progress
from tpuchat.protocol.records import Beam, FinishReason, Loaded, Reply, Timings

DEFAULT_LENGTH = 256  # Beams do not stream, and generate() keeps every step's scores.


def check(opening: Opening, loaded: Loaded) -> None:
    if loaded.setup.tp_size > 1:
        raise BadInput("Beam search runs on one chip only.", "Set beams to 1, or load the model with --tp 1.")
    if opening.reply.sampling.watermark != "off":
        raise BadInput("Beam search cannot be watermarked.", "Set beams to 1, or turn the watermark off.")


def search(
    model: Any, opening: Opening, stream: ReplyStream, loaded: Loaded, compiles: CompileLog, emit: Emit
) -> Reply:
    reply, prompt = opening.reply, opening.prompt.ids
    sampling = reply.sampling
    limit = min(sampling.max_new_tokens or DEFAULT_LENGTH, loaded.setup.context - len(prompt))
    if loaded.setup.device == "tpu":
        reply.notices.append("Beam search goes through generate(), so on a TPU it compiles at every new length.")
    stream.begin(reply)

    def is_cancelled(ids: Tensor, *_: object, **__: object) -> Tensor:
        emit(Progress(f"Searching {sampling.beams} beams", ids.shape[1] - len(prompt), limit))
        return torch.full(ids.shape[:1], stream.cancelled).to(ids.device)

    started, ids = time.perf_counter(), torch.tensor([prompt])
    try:
        with compiles.expected("eager", f"{sampling.beams} beams", "Beam search meets new shapes", only_if_any=True):
            output = model.generate(
                input_ids=ids.to(model.device),
                attention_mask=torch.ones_like(ids).to(model.device),
                do_sample=False,
                num_beams=sampling.beams,
                num_return_sequences=sampling.beams,
                max_new_tokens=limit,
                repetition_penalty=sampling.repetition_penalty,
                eos_token_id=loaded.eos_ids or None,
                stop_strings=list(sampling.stop) or None,
                tokenizer=opening.vocabulary.tokenizer,
                stopping_criteria=[is_cancelled],
                output_scores=True,
                return_dict_in_generate=True,
                disable_compile=True,
            )
            # A beam that ended early is padded, and has the index -1 from there on.
            sequences, indices, scores = (
                output[name].cpu() for name in ("sequences", "beam_indices", "sequences_scores")
            )
    except Exception as error:  # The chat's own cache was never touched, so the engine can go on.
        raise Failure.of(describe(error, "Beam search")) from error
    seconds = time.perf_counter() - started
    cut: FinishReason = (
        "cancelled" if stream.cancelled else "context" if len(prompt) + limit == loaded.setup.context else "length"
    )
    beams = [
        _beam(opening, sequence[len(prompt) :][: int((steps >= 0).sum())].tolist(), float(score), cut)
        for sequence, steps, score in zip(sequences, indices, scores, strict=True)
    ]
    sent_at = stream.request.sent_at
    timings = Timings(compiles.seconds_since(sent_at), first_token_s=round(time.time() - sent_at, 4))
    timings.decode_tokens_per_s = round(len(beams[0].token_ids) / seconds, 2)
    return replace(reply.as_beam(beams[0]), beams=beams, compiles=compiles.since(sent_at), timings=timings)


def _beam(opening: Opening, tokens: list[int], score: float, cut: FinishReason) -> Beam:
    transcriber = opening.transcriber()
    parts = [*map(transcriber.feed, tokens), transcriber.finish(cancelled=cut == "cancelled")]
    ended = bool(tokens) and tokens[-1] in opening.vocabulary.eos_ids
    return Beam(
        text="".join(part.answer for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        token_ids=tokens,
        finish_reason="stop" if transcriber.met_stop_string else "eos" if ended else cut,
        score=score,
    )
