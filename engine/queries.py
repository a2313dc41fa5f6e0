"""Answering clients' questions about the loaded model."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tpuchat.engine.generation import watermark
from tpuchat.engine.inspect import logit_lens, tensor_stats, tokens
from tpuchat.engine.loaded_model import LoadedModel
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.server.server import Question
from tpuchat.engine.sharding.tp_plan import WrongOutput
from tpuchat.errors import Failure, summarize
from tpuchat.protocol import queries
from tpuchat.protocol.messages import Emit, Progress
from tpuchat.protocol.records import Problem

log = logging.getLogger(__name__)
GroupQuery = queries.MeasureTensor | queries.Lens  # These use the sharded weights, so every rank takes part.


def run_on_this_rank(model: LoadedModel, query: GroupQuery) -> Any:
    if isinstance(query, queries.MeasureTensor):
        return tensor_stats.measure(model.module, query.name, model.group)
    return logit_lens.logits_by_layer(
        model.module, query.ids, model.backend, model.description.setup.context, model.compiles
    )


class QueryHandler:
    """Runs on rank 0. `announce` tells the other ranks to take part in a query."""

    def __init__(self, model: LoadedModel, emit: Emit, announce: Callable[[GroupQuery], None]) -> None:
        self._model, self._emit, self._announce = model, emit, announce

    def answer_in_background(self, questions: SimpleQueue[Question]) -> None:
        """Start a thread for the questions that need no device, so that they never wait for a reply."""

        def answer_forever() -> None:
            while True:
                self.answer(questions.get())

        threading.Thread(target=answer_forever, daemon=True).start()

    def answer(self, question: Question) -> None:
        query = question.ask.query
        try:
            question.answer(self._find_answer(query))
        except Failure as failure:
            question.refuse(failure.problem)
        except Exception as error:
            if isinstance(query, GroupQuery) and self._model.group.size > 1:
                raise  # The other ranks may be waiting in a collective, so the group has to end.
            log.exception("A question failed")
            question.refuse(Problem(f"That did not work with this model: {summarize(error)}", "The log has more."))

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
            case queries.Preflight():
                self._emit(Progress("Checking the new settings"))
                weights.require_loadable(load_plan.prepare(query.options, loaded.hardware))
                return None
            case queries.MeasureTensor():
                name = tensor_stats.find_tensor(model.module, query.name)
                self._emit(Progress("Measuring a tensor"))
                return self._run_on_every_rank(queries.MeasureTensor(name))
            case queries.Lens():
                fits_context = 0 < len(query.ids) <= loaded.setup.context
                if not fits_context or max(*query.ids, query.chosen_id) >= loaded.vocabulary:
                    fix = "Load the model and context that wrote them."
                    raise Failure("These tokens do not fit the loaded model.", fix)
                self._emit(Progress("Running the logit lens"))
                return logit_lens.guesses(self._run_on_every_rank(query), query.chosen_id, model.vocabulary)

    def _replan(self, query: queries.Replan) -> queries.Replanned:
        try:
            return queries.Replanned(self._model.load_plan.planned(tp=query.tp, tp_rules=query.rules))
        except Failure as failure:
            return queries.Replanned(
                None, failure.problem, failure.suggested_rules if isinstance(failure, WrongOutput) else {}
            )

    def _run_on_every_rank(self, query: GroupQuery) -> Any:
        self._announce(query)
        return run_on_this_rank(self._model, query)
