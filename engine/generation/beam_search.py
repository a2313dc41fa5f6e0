"""Beam search, through transformers' generate(). The best beam becomes the reply, and the others are kept with it."""

from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.failures import describe
from tpuchat.engine.generation.callback_iterator import iterate_callbacks
from tpuchat.engine.generation.hf_generate import call_generate
from tpuchat.engine.generation.outputs import LaunchedStep, PromptRead, finished_step
from tpuchat.engine.generation.sequence import Sequence
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Phase, Progress
from tpuchat.protocol.records import Beam, FinishReason

DEFAULT_LENGTH = 256  # Beams do not stream, and generate() keeps every step's scores in memory.


def decode(model: Any, sequence: Sequence) -> Generator[LaunchedStep, None, None]:
    """Each step only reports progress, since no token is certain until the search ends. Then it sets the beams."""
    sampling, prompt = sequence.sampling, sequence.prompt.ids
    limit = min(sampling.max_new_tokens or DEFAULT_LENGTH, sequence.max_tokens)

    def search(hand_over: Callable[[LaunchedStep], None]) -> list[Tensor]:
        def should_stop(ids: Tensor, *_: object, **__: object) -> Tensor:
            progress = Progress(Phase.DECODE, f"Searching {sampling.beams} beams", ids.shape[1] - len(prompt), limit)
            hand_over(finished_step(progress))
            return torch.full(ids.shape[:1], sequence.cancelled).to(ids.device)

        output = call_generate(
            model,
            prompt,
            num_beams=sampling.beams,
            num_return_sequences=sampling.beams,
            max_new_tokens=limit,
            repetition_penalty=sampling.repetition_penalty,
            eos_token_id=sorted(sequence.eos_ids) or None,
            stop_strings=list(sampling.stop) or None,
            tokenizer=sequence.vocabulary.tokenizer,
            stopping_criteria=[should_stop],
            output_scores=True,
            return_dict_in_generate=True,
        )
        return [output[name].cpu() for name in ("sequences", "beam_indices", "sequences_scores")]

    yield finished_step(PromptRead(0))
    try:
        all_ids, beam_indices, scores = yield from iterate_callbacks(search)
    except Exception as error:  # The chat's own cache was never touched, so the engine can go on.
        raise Failure.of(describe(error, "Beam search")) from error
    at_limit: FinishReason = "context" if len(prompt) + limit == sequence.context else "length"
    for ids, indices, score in zip(all_ids, beam_indices, scores, strict=True):
        length = int((indices >= 0).sum())  # A beam that ended early is padded, and has the index -1 from there on.
        tokens = ids[len(prompt) : len(prompt) + length].tolist()
        sequence.beams.append(_beam(sequence, tokens, float(score), "cancelled" if sequence.cancelled else at_limit))
    sequence.finish_reason = sequence.beams[0].finish_reason


def _beam(sequence: Sequence, tokens: list[int], score: float, if_unfinished: FinishReason) -> Beam:
    text = sequence.new_text_stream()
    parts = [*map(text.feed, tokens), text.finish(cancelled=if_unfinished == "cancelled")]
    if not sequence.beams:  # The best beam becomes the reply.
        sequence.reply.notices += text.notices()
    met_eos = bool(tokens) and tokens[-1] in sequence.eos_ids
    return Beam(
        text="".join(part.answer for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        token_ids=tokens,
        finish_reason="stop" if text.met_stop_string else "eos" if met_eos else if_unfinished,
        score=score,
    )
