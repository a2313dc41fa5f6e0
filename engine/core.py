"""Rank 0's loop: clients' requests first, and the remaining compiles when there are none."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from tpuchat.engine import compile_cache
from tpuchat.engine.generation import beam_search, watermark
from tpuchat.engine.generation.request import Opening, open_reply
from tpuchat.engine.generation.sampling import Sampler
from tpuchat.engine.generation.sequence import LeadingDriver
from tpuchat.engine.inspect import explore
from tpuchat.engine.loaded_model import CompileNext, Decode, Job, Rank
from tpuchat.engine.loading import load_plan, weights
from tpuchat.engine.server.reply_stream import ReplyStream
from tpuchat.engine.server.server import Question, Server
from tpuchat.engine.sharding.tp_plan import WrongOutput
from tpuchat.engine.text.vocabulary import Vocabulary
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
        compile_cache.take_inventory()
        self._emit(Ready(self._loaded))
        threading.Thread(target=self._answer_quick_questions, daemon=True).start()
        while True:
            self._emit(Progress(""))
            try:
                job = self._server.jobs.get(timeout=_IDLE_SECONDS if self._rank.runner.pending else None)
            except queue.Empty:
                self._on_every_rank(CompileNext())
                compile_cache.take_inventory()
                continue
            if isinstance(job, Question):
                alone = self._rank.group.size == 1 or isinstance(job.ask.query, queries.Preflight)
                _respond(job, self._examine, fatal=not alone)
            elif job.take_turn():
                self._reply(job)

    def _on_every_rank(self, job: CompileNext | queries.MeasureTensor | queries.Lens) -> Any:
        return self._rank.perform(self._rank.group.share(job, Job))

    def _reply(self, stream: ReplyStream) -> None:
        rank = self._rank
        try:
            opening = open_reply(stream.request, self._loaded, self._vocabulary)
            if opening.reply.sampling.beams > 1 and not stream.request.start.ids:
                beam_search.check(opening, self._loaded)
                stream.finish(beam_search.search(rank.model, opening, stream, self._loaded, rank.compiles, self._emit))
                return
        except Failure as failure:
            stream.refuse(failure.problem)
            return
        driver = LeadingDriver(stream, opening, self._loaded, self._sampler(opening), rank.group, self._emit)
        job = Decode(opening.ids, opening.prompt.settled, opening.reply.sampling.drafting == "on")
        rank.group.share(job, Job)
        drafts = rank.runner.run(job.ids, job.settled, driver, job.drafting)
        if driver.failure:
            stream.refuse(driver.failure.problem)
        else:
            stream.finish(driver.finish(drafts, rank.compiles))

    def _sampler(self, opening: Opening) -> Sampler:
        sampling, request = opening.reply.sampling, opening.request
        if sampling.watermark == "off":
            return self._rank.runner.sampler(sampling, opening.ids, request.logprobs)
        return watermark.MarkingSampler(sampling, opening.ids, request.logprobs, request.watermark_keys)

    def _examine(self, query: queries.Query) -> object:
        if isinstance(query, queries.Preflight):
            self._emit(Progress("Checking the new settings"))
            weights.require_loadable(load_plan.prepare(query.options, self._loaded.hardware))
            return None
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
        if isinstance(query, queries.Detect):
            if max(query.ids, default=0) >= self._loaded.vocabulary:
                raise Failure("These tokens are not the loaded model's.", "Load the model that wrote them.")
            return watermark.detect(query.method, query.keys, query.ids, self._rank.model.config)
        assert isinstance(query, queries.Replan)
        try:
            return queries.Replanned(self._rank.load_plan.planned(tp=query.tp, tp_rules=query.rules))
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
