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
from tpuchat.engine.inspect import logit_lens, tensor_stats, tokens
from tpuchat.engine.loaded_model import LoadedModel
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.sharding.tp_plan import WrongOutput
from tpuchat.engine.sharding.verdicts import judge_styles
from tpuchat.errors import Failure
from tpuchat.protocol import queries
from tpuchat.protocol.messages import Ask, Emit, Notice, Phase, Planned, Progress, Ready, Refused
from tpuchat.protocol.options import EngineOptions

GroupQuery = queries.MeasureTensor | queries.Lens  # These use the sharded weights, so every rank takes part.


def run_on_this_rank(model: LoadedModel, query: GroupQuery) -> Any:
    if isinstance(query, queries.MeasureTensor):
        return tensor_stats.measure(model.module, query.name, model.group)
    context = model.description.setup.context
    with model.backend.running_the_model():
        return logit_lens.logits_by_layer(model.module, query, model.backend, context, model.compiles)


class QueryHandler:
    """Runs on rank 0. `announce` tells the other ranks to take part in a query."""

    def __init__(
        self, model: LoadedModel, front: FrontLink, emit: Emit, announce: Callable[[GroupQuery], None]
    ) -> None:
        self._model, self._front, self._emit, self._announce = model, front, emit, announce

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
                fits_context = 0 < len(query.ids) <= loaded.setup.context
                if not fits_context or max(*query.ids, query.chosen_id) >= loaded.vocabulary:
                    fix = "Load the model and context that wrote them."
                    raise Failure("These tokens do not fit the loaded model.", fix)
                self._emit(Progress(Phase.INSPECTING, "Running the logit lens"))
                return logit_lens.guesses(self._run_on_every_rank(query), query.chosen_id, model.vocabulary)

    def _reconfigure(self, options: EngineOptions) -> bool:
        model = self._model
        model.warmup.wait_for_compiler()  # Building a model changes torch's default dtype for every thread.
        self._emit(Progress(Phase.LOADING, "Checking what is to be loaded"))
        wanted = load_plan.prepare(options, model.description.hardware)
        weights.require_loadable(wanted)
        if not wanted.differs_only_in_adapter(model.load_plan):
            return False
        model.change_adapter(wanted)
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
