"""Answering clients' questions about the loaded model."""

import dataclasses
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from tpuchat.engine import compile_cache
from tpuchat.engine.failures import failing_alone, fatal_on_error
from tpuchat.engine.front_link import FrontLink
from tpuchat.engine.generation import watermark
from tpuchat.engine.inspect import activations, attention, logit_lens, tensor_stats, tokens
from tpuchat.engine.inspect.documents import Encoder
from tpuchat.engine.inspect.padding import padded_length
from tpuchat.engine.loaded_model import LoadedModel
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.sharding.tp_plan import WrongOutput
from tpuchat.engine.sharding.verdicts import judge_styles
from tpuchat.errors import Failure
from tpuchat.protocol import queries
from tpuchat.protocol.messages import Ask, Emit, Notice, Phase, Planned, Progress, Ready, Refused
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.queries import GroupQuery


def run_on_this_rank(model: LoadedModel, query: GroupQuery) -> Any:
    module, backend, compiles, context = model.module, model.backend, model.compiles, model.description.setup.context
    if isinstance(query, queries.MeasureTensor):
        return tensor_stats.measure(module, query.name, model.group)
    with backend.running_the_model():
        match query:
            case queries.Lens():
                return logit_lens.logits_by_layer(module, query, backend, context, compiles)
            case queries.ScoreWindows():
                return model.scorer.run(query)
            case queries.MeasureActivations():
                length = padded_length(model.warmup, len(query.ids))
                with compiles.expected_once("activations", f"{length} tokens", "The activations view"):
                    return activations.measure(module, query.ids, length, model.group)
            case queries.MeasureAttention():
                return attention.weights_of_last_token(module, query.ids, model.warmup, model.group, compiles)


class QueryHandler:
    """Runs on rank 0. `announce` tells the other ranks to take part in a query."""

    def __init__(
        self, model: LoadedModel, front: FrontLink, emit: Emit, announce: Callable[[GroupQuery], None]
    ) -> None:
        self._model, self._front, self._emit, self._announce = model, front, emit, announce
        self._last_attention: tuple[list[int], attention.Weights] | None = None  # The ids, and what was found.

    def answer_in_background(self) -> None:
        """Start a thread for the questions that need no device, so that they never wait for a reply."""

        def answer_forever() -> None:
            while True:
                self.answer(self._front.quick_questions.get())

        threading.Thread(target=answer_forever, daemon=True).start()

    def answer(self, question: Ask) -> None:
        try:
            with failing_alone("That request"):
                self._front.answer(question, self._find_answer(question.query))
        except Failure as failure:
            self._front.send(Refused(question.id, failure.problem))

    def _find_answer(self, query: queries.Query) -> object:
        model, loaded = self._model, self._model.description
        match query:
            case queries.Tokenize():
                return tokens.tokenize(model.vocabulary, query.text)
            case queries.ExplainPrompt():
                return tokens.explain(model.vocabulary, query.ids, query.turns)
            case queries.ListTokenBytes():
                return tokens.bytes_by_id(model.vocabulary, loaded.vocabulary)
            case queries.Encode():
                return list(map(Encoder(query, model.vocabulary, loaded.setup.context).encode, query.documents))
            case queries.Detect():
                if max(query.ids, default=0) >= loaded.vocabulary:
                    raise Failure("These tokens are not the loaded model's.", "Load the model that wrote them.")
                return watermark.detect(query.method, query.keys, query.ids, model.module.config)
            case queries.Replan():
                return self._replan(query)
            case queries.JudgeStyles():
                return self._judge_styles(query)
            case queries.Reconfigure():
                return self._reconfigure(query.options)
            case queries.CheckCacheInPlace():
                if not model.warmup.runner or model.group.size > 1:
                    raise Failure("Only the static loop on one rank can be checked for this.")
                self._emit(Progress(Phase.INSPECTING, "Checking the cache"))
                with model.backend.running_the_model():
                    return model.warmup.runner.decodes_in_place()
            case queries.MeasureTensor():
                name = tensor_stats.find_tensor(model.module, query.name)
                self._emit(Progress(Phase.INSPECTING, "Measuring a tensor"))
                return self._run_on_every_rank(queries.MeasureTensor(name))
            case queries.Lens():
                self._require_fit(query.ids)
                self._require_fit([query.chosen_id])
                self._emit(Progress(Phase.INSPECTING, "Running the logit lens"))
                return logit_lens.guesses(self._run_on_every_rank(query), query.chosen_id, model.vocabulary)
            case queries.ScoreWindows():
                for window in query.windows:
                    self._require_fit(window.ids)
                self._emit(Progress(Phase.INSPECTING, "Scoring"))
                return model.scorer.answers(query, self._run_on_every_rank(query), model.vocabulary)
            case queries.MeasureActivations():
                self._require_fit(query.ids)
                self._emit(Progress(Phase.INSPECTING, "Measuring the activations"))
                return self._run_on_every_rank(query)
            case queries.MeasureAttention():
                return attention.select(self._attention_weights(query), query.layer, query.head)

    def _require_fit(self, ids: list[int]) -> None:
        loaded = self._model.description
        if not 0 < len(ids) <= loaded.setup.context:
            raise Failure("These tokens do not fit the loaded model.", "Load the model and context that wrote them.")
        if (highest := max(ids)) >= loaded.vocabulary:
            cause = f"These tokens do not fit the loaded model, whose embedding has no row for the id {highest:,}."
            raise Failure(cause, "Load the model that wrote them. `tpuchat check` tells if its tokenizer is another's.")

    def _attention_weights(self, query: queries.MeasureAttention) -> attention.Weights:
        self._require_fit(query.ids)
        if not self._model.warmup.runner and len(query.ids) > (limit := attention.MOST_TOKENS_WITHOUT_A_CACHE):
            cause = f"This model runs through generate(), so its attention is shown only for the first {limit} tokens."
            raise Failure(cause, "Choose an earlier token.")
        if not self._last_attention or self._last_attention[0] != query.ids:
            self._emit(Progress(Phase.INSPECTING, "Measuring the attention"))
            self._last_attention = (query.ids, self._run_on_every_rank(query))
        return self._last_attention[1]

    def _reconfigure(self, options: EngineOptions) -> bool:
        model = self._model
        model.warmup.wait_for_compiler()  # Building a model changes torch's default dtype for every thread.
        self._emit(Progress(Phase.LOADING, "Checking what is to be loaded"))
        wanted = load_plan.prepare(options, model.description.hardware)
        weights.require_loadable(wanted)
        if not wanted.differs_only_in_adapter(model.load_plan):
            return False
        model.change_adapter(wanted)
        self._last_attention = None
        compile_cache.record_contents()
        self._front.send(Planned(options.model or wanted.source.name, wanted.hardware.device, wanted.files))
        for notice in wanted.adapter_notices():
            self._emit(Notice(notice, about_adapter=True))
        model.announce_tokenizer()
        self._emit(Ready(model.description, model.pids))
        return True

    def _replan(self, query: queries.Replan) -> queries.Replanned:
        try:
            return queries.Replanned(self._model.load_plan.planned(tp=query.tp, tp_rules=query.rules))
        except Failure as failure:
            return queries.Replanned(
                None, failure.problem, failure.suggested_rules if isinstance(failure, WrongOutput) else {}
            )

    def _judge_styles(self, query: queries.JudgeStyles) -> list[queries.StyleVerdict]:
        loaded = self._model.load_plan
        # The model's spec can depend on the number of ranks.
        wanted = dataclasses.replace(loaded, options=replace(loaded.options, tp=query.tp))
        return judge_styles(wanted.spec, wanted.hardware, wanted.options, query)

    def _run_on_every_rank(self, query: GroupQuery) -> Any:
        # After an error, the other ranks of a group may be waiting in a collective.
        with fatal_on_error() if self._model.group.size > 1 else nullcontext():
            self._announce(query)
            return run_on_this_rank(self._model, query)
