"""Rank 0's loop: clients' requests first, and the remaining compiles when there are none."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec.structs import replace

from tpuchat.engine import explore
from tpuchat.engine.generate import LeadingDriver, Vocabulary
from tpuchat.engine.rank import CompileNext, Decode, Job, Rank
from tpuchat.engine.replies import LiveReply
from tpuchat.engine.server import Question, Server
from tpuchat.engine.sharding.planner import make_plan
from tpuchat.engine.sharding.rules import WrongOutput
from tpuchat.errors import Failure, summarize
from tpuchat.protocol import queries
from tpuchat.protocol.messages import Progress, Ready
from tpuchat.protocol.records import Problem

log = logging.getLogger(__name__)
_IDLE_SECONDS = 0.3  # A script's next request comes sooner than this, and should not find a compile in its way.


class Leader:
    def __init__(self, rank: Rank, server: Server) -> None:
        self._rank, self._server, self._emit = rank, server, rank.emit
        self._loaded = rank.describe(server.options)
        self._vocabulary = Vocabulary(rank.tokenizer, frozenset(self._loaded.eos_ids))

    def serve(self) -> NoReturn:
        self._server.pids = self._rank.pids
        self._emit(Ready(self._loaded))
        threading.Thread(target=self._answer_quick_questions, daemon=True).start()
        while True:
            self._emit(Progress(""))
            try:
                job = self._server.jobs.get(timeout=_IDLE_SECONDS if self._rank.runner.pending else None)
            except queue.Empty:
                self._on_every_rank(CompileNext())
                continue
            if isinstance(job, Question):
                _respond(job, self._examine, fatal=self._rank.group.size > 1)
            elif job.take_turn():
                self._reply(job)

    def _on_every_rank(self, job: CompileNext | queries.MeasureTensor | queries.Lens) -> Any:
        return self._rank.perform(self._rank.group.share(job, Job))

    def _reply(self, live: LiveReply) -> None:
        rank = self._rank
        try:
            driver = LeadingDriver(live, self._loaded, self._vocabulary, rank.runner.sampler, rank.group, self._emit)
        except Failure as failure:
            live.refuse(failure.problem)
            return
        rank.group.share(Decode(driver.ids, driver.settled), Job)
        drafts = rank.runner.run(driver.ids, driver.settled, driver)
        live.finish(driver.finish(drafts, rank.compiles.since(live.request.sent_at)))

    def _examine(self, query: queries.Query) -> object:
        if isinstance(query, queries.MeasureTensor):
            name = explore.find_tensor(self._rank.model, query.name)
            self._emit(Progress("Measuring a tensor"))
            return self._on_every_rank(queries.MeasureTensor(name))
        assert isinstance(query, queries.Lens)
        if (
            not 0 < len(query.ids) <= self._loaded.setup.context
            or max(*query.ids, query.chosen_id) >= self._loaded.vocabulary
        ):
            raise Failure("These tokens do not fit the loaded model.", "Load the model and context that wrote them.")
        self._emit(Progress("Running the logit lens"))
        return explore.guesses(self._on_every_rank(query), query.chosen_id, self._vocabulary)

    def _answer_quick_questions(self) -> None:
        while True:
            _respond(self._server.quick_questions.get(), self._look_up, fatal=False)

    def _look_up(self, query: queries.Query) -> object:
        if isinstance(query, queries.Tokenize):
            return explore.tokenize(self._vocabulary, query.text)
        if isinstance(query, queries.ExplainPrompt):
            return explore.explain(self._vocabulary, query.ids, query.turns)
        assert isinstance(query, queries.Replan)
        recipe = self._rank.recipe
        options = replace(recipe.options, tp=query.tp, tp_rules=query.rules)
        try:
            return queries.Replanned(make_plan(recipe.blueprint_for(options), recipe.hardware, options))
        except Failure as failure:
            return queries.Replanned(None, failure.problem, failure.cure if isinstance(failure, WrongOutput) else {})


def _respond(question: Question, find_answer: Callable[[queries.Query], object], fatal: bool) -> None:
    """`fatal`: whether an unforeseen error leaves other ranks waiting, so that the group must end."""
    try:
        question.answer(find_answer(question.ask.query))
    except Failure as failure:
        question.refuse(failure.problem)
    except Exception as error:
        if fatal:
            raise
        log.exception("A question failed")
        question.refuse(Problem(f"That did not work with this model: {summarize(error)}", "The log has more."))
