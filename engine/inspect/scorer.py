"""Scoring windows on one rank, in passes that share nothing with the chat's cache and programs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.step import ProgramRejected, Shape, StepSpec
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.inspect import losses
from tpuchat.engine.inspect.losses import Inputs, Outputs
from tpuchat.engine.inspect.padding import is_padded, padded_length
from tpuchat.engine.non_finite import NonFiniteOutput, first_non_finite_weight
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.runtime.warmup import Warmup
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.protocol.messages import Emit, Notice
from tpuchat.protocol.queries import ScoreWindows, TopTokens, Window, WindowScore

_REASON = "Scores a window of text"
_Pass = Callable[[Inputs], Outputs]


class _Sizes(NamedTuple):
    """What a compiled pass is fixed to."""

    tokens: int
    wanted: int
    top: int


class Predicted(NamedTuple):
    """What has left the device for one window, with a row for each target."""

    wanted_logprobs: Tensor
    top_logprobs: Tensor
    top_ids: Tensor


class Scorer:
    """Scores windows. On a device that compiles every shape, they are padded to a few lengths, with a program each."""

    def __init__(
        self, model: Any, backend: Backend, group: ControlGroup, warmup: Warmup, compiles: CompileLog, emit: Emit
    ) -> None:
        self._model, self._backend, self._group = model, backend, group
        self._warmup, self._compiles, self._emit = warmup, compiles, emit
        self._vocab_size: int = model.config.get_text_config().vocab_size
        self._passes: dict[_Sizes, _Pass] = {}

    def run(self, query: ScoreWindows) -> list[Predicted]:
        """Launch every window before fetching any, so that the device does not wait for the host."""
        launched = [self._launch(window, query) for window in query.windows]
        return [
            Predicted(*(tensor.cpu()[: len(window.targets)] for tensor in tensors))
            for window, tensors in zip(query.windows, launched, strict=True)
        ]

    def answers(self, query: ScoreWindows, predicted: list[Predicted], vocabulary: Vocabulary) -> list[WindowScore]:
        """Turn what `run` gave into the query's answer. Only rank 0 does this."""
        texts = {id: vocabulary.text_of(id) for one in predicted for id in one.top_ids[:, 0].unique().tolist()}
        answers = []
        for window, (wanted_logprobs, top_logprobs, top_ids) in zip(query.windows, predicted, strict=True):
            if not wanted_logprobs[:, 0].isfinite().all():
                # The other ranks have moved on, so this one searches only its own shards.
                raise NonFiniteOutput(first_non_finite_weight(self._model, ControlGroup()))
            guess_ids = top_ids[:, 0].tolist()
            top = TopTokens(top_ids.int().numpy().tobytes(), top_logprobs.numpy().tobytes()) if query.keep_top else None
            answers.append(
                WindowScore(
                    losses=(0 - wanted_logprobs[:, 0]).tolist(),  # Negating would give a loss of -0.0.
                    guess_ids=guess_ids,
                    guesses=[texts[id] for id in guess_ids],
                    guess_logprobs=top_logprobs[:, 0].tolist(),
                    kl=self._kl(window, wanted_logprobs[:, 1:]),
                    top=top,
                )
            )
        return answers

    def _launch(self, window: Window, query: ScoreWindows) -> tuple[Tensor, ...]:
        """Start one window's pass, and return the fields of a Predicted while they are still on the device."""
        ids, targets, top = torch.tensor(window.ids), torch.tensor(window.targets), query.keep_top or 1
        wanted = torch.cat([ids[targets, None], _reference_of(window)[0].clamp(max=self._vocab_size - 1)], 1)
        inputs = Inputs(ids[None], targets - 1, wanted)
        if not is_padded(self._warmup):
            with self._compiles.expected_once("score", f"{len(ids)} tokens", _REASON):
                return self._eagerly(inputs, top)[:3]
        length = max(padded_length(self._warmup, len(ids), query.pad_to), self._warmup.check.reference_tokens)
        sizes = _Sizes(length, wanted.shape[1], top)
        if sizes not in self._passes:
            with self._compiles.expected("score", f"{sizes.tokens} tokens", _REASON):
                self._passes[sizes] = self._compile(sizes)
        return self._passes[sizes](_padded(inputs, sizes.tokens))[:3]

    def _eagerly(self, inputs: Inputs, top: int) -> Outputs:
        return losses.predict(self._model, Inputs(*(tensor.to(self._backend.device) for tensor in inputs)), top)

    def _compile(self, sizes: _Sizes) -> _Pass:
        """Return a checked program, or else the eager pass, once each of its operations has been compiled."""
        example = _padded(self._example(sizes.wanted), sizes.tokens)
        if self._warmup.is_on_fast_path:
            try:
                program = self._as_one_program(sizes, example)
                if not self._group.all_true(self._is_right(program(example), example, sizes.top)):
                    raise ProgramRejected("its program did not agree with a plain forward pass")
                return program
            except ProgramRejected as error:
                self._emit(Notice(f"Scoring runs one operation at a time, which is slower, because {error}."))
        eager = partial(self._eagerly, top=sizes.top)
        eager(example).top_ids.cpu()
        return eager

    def _as_one_program(self, sizes: _Sizes, example: Inputs) -> _Pass:
        buffers = Inputs(*(tensor.to(self._backend.device) for tensor in example))
        step = StepSpec(
            shape=Shape("prefill", sizes.tokens, sizes.tokens),
            run=lambda: tuple(losses.predict(self._model, buffers, sizes.top)),
            model=self._model,
            input_ids=buffers.ids,
            position=self._backend.zeros((), torch.long),
            constants=[buffers.rows, buffers.wanted],
            kv_buffers=[],
            state=[],
            scratch=[],
        )
        compilation = self._backend.compile_fast_step(step, self._group)
        if compilation.compile:
            compilation.compile()
        program = compilation.finish()

        def run(inputs: Inputs) -> Outputs:
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor)
            return Outputs(*program())

        return run

    def _example(self, wanted: int) -> Inputs:
        """The tokens of the self-check, whose logits are known from a plain forward pass."""
        ids, rows = torch.tensor([self._warmup.check.reference_ids]), torch.tensor(self._warmup.check.checked_positions)
        return Inputs(ids, rows, torch.arange(len(rows) * wanted).view(len(rows), wanted) % self._vocab_size)

    def _is_right(self, outputs: Outputs, example: Inputs, top: int) -> bool:
        """Check the logits against the plain pass, and the device's softmax and top tokens against the host's."""
        rows = len(self._warmup.check.checked_positions)
        fetched = Outputs(*(tensor.cpu()[:rows] for tensor in outputs))
        logits = fetched.first_logits.float()
        expected = losses.summarize(logits, example.wanted[:rows], top)
        at_top_ids = logits.log_softmax(-1).gather(1, fetched.top_ids.long().clamp(0, logits.shape[1] - 1))
        pairs = (
            (fetched.wanted_logprobs, expected.wanted_logprobs),
            (fetched.top_logprobs, expected.top_logprobs),
            (at_top_ids, expected.top_logprobs),
        )
        # The compiler may feed the softmax logits of a higher precision than those that it returns.
        rounding = 0.01 + torch.finfo(self._model.dtype).eps * float(logits.nan_to_num(0, 0, 0).abs().max())
        agrees_with_host = all(torch.allclose(ours, theirs, rtol=0, atol=rounding) for ours, theirs in pairs)
        return agrees_with_host and self._warmup.check.is_near_reference(logits)

    def _kl(self, window: Window, logprobs: Tensor) -> list[float]:
        if not window.reference:
            return []
        ids, reference = _reference_of(window)
        unknown = ids >= self._vocab_size  # Only the other model has these tokens, so they count among the rest.
        reference, logprobs = reference.masked_fill(unknown, -torch.inf), logprobs.masked_fill(unknown, -torch.inf)
        return losses.kl_over_top_tokens(reference, logprobs).tolist()


def _reference_of(window: Window) -> tuple[Tensor, Tensor]:
    """The other model's likeliest ids and their logprobs, as [targets, top]. With no reference, `top` is zero."""
    top, rows = window.reference or TopTokens(b"", b""), len(window.targets)
    ids, logprobs = np.frombuffer(top.ids, np.int32), np.frombuffer(top.logprobs, np.float32)
    shape = (rows, len(ids) // rows)
    return torch.tensor(ids).long().view(shape), torch.tensor(logprobs).view(shape)


def _padded(inputs: Inputs, tokens: int) -> Inputs:
    """Pad with zeros. No earlier token sees the padding, and its rows are dropped after they are fetched."""
    pad, rows = torch.nn.functional.pad, tokens - len(inputs.rows)
    ids = pad(inputs.ids, (0, tokens - inputs.ids.shape[1]))
    return Inputs(ids, pad(inputs.rows, (0, rows)), pad(inputs.wanted, (0, 0, 0, rows)))
