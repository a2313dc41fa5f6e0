"""The engine's loop: take a job, and if it is a reply, call `step()` until the reply ends. Every rank runs it."""

import queue
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

from msgspec import Struct

from tpuchat.engine import compile_cache
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.lockstep import Lockstep
from tpuchat.engine.failures import describe, failing_alone
from tpuchat.engine.front_link import FrontLink
from tpuchat.engine.generation import beam_search, custom_generate, hf_generate, request
from tpuchat.engine.generation.outputs import LaunchedStep, Launches
from tpuchat.engine.generation.request import PreparedRequest
from tpuchat.engine.generation.sequence import Record, Sequence
from tpuchat.engine.loaded_model import LoadedModel
from tpuchat.engine.non_finite import NonFiniteOutput, first_non_finite_weight
from tpuchat.engine.queries import QueryHandler, run_on_this_rank
from tpuchat.engine.runtime import static_decoder
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Ask, Emit, Generate, Phase, Progress, Ready, Refused, Snapshot, Token
from tpuchat.protocol.queries import GroupQuery

_IDLE_SECONDS = 0.3  # A script's next request comes sooner than this, and should not find a trace in its way.


class AdvanceWarmup(Struct, tag=True):
    """Do the next piece of the warm-up."""


Job = PreparedRequest | AdvanceWarmup | GroupQuery  # What rank 0 tells the other ranks to do.


class Generation:
    """One reply while it is being written."""

    def __init__(self, sequence: Sequence, launches: Launches, lockstep: Lockstep) -> None:
        self._sequence, self._launches, self._lockstep = sequence, launches, lockstep
        self._in_flight: deque[LaunchedStep] = deque()

    def step(self) -> list[Record]:
        """Launch the next step, read the last one, apply the stop rules, and return the records for clients."""
        sequence, in_flight = self._sequence, self._in_flight

        # The device gets its next step first, so that it works while the host turns the last token into text.
        launched = next(self._launches, None)
        if launched:
            in_flight.append(launched)
        steps_to_leave_in_flight = 1 if launched and launched.can_overlap else 0

        records: list[Record] = []
        while len(in_flight) > steps_to_leave_in_flight and not sequence.finish_reason:
            records += sequence.advance(in_flight.popleft().read())
        if not launched and not sequence.finish_reason:  # The decoder ran out of steps before any stop rule applied.
            sequence.finish_reason = "cancelled"

        # A chunk of the prompt can take seconds, so until the first token a cancel is not left to lag behind.
        sequence.cancelled |= self._lockstep.exchange(sequence.ids, wait=not sequence.sampled_tokens)
        return records


class EngineCore:
    """Serves one loaded model. Rank 0 is the driver, which picks each job, and the other ranks are its workers."""

    def __init__(self, model: LoadedModel, emit: Emit) -> None:
        self._model, self._group, self._emit = model, model.group, emit

    def run_driver(self, front: FrontLink) -> NoReturn:
        """Do the jobs that the front sends, and go on with the warm-up while there are none."""
        queries = QueryHandler(self._model, front, self._emit, announce=self._announce)
        compile_cache.record_contents()
        self._emit(Ready(self._model.description, self._model.pids))
        queries.answer_in_background()
        while True:
            self._emit(Progress(Phase.IDLE))
            job = self._warm_up_until_a_job(front)
            if isinstance(job, Ask):
                queries.answer(job)
            else:
                self._reply(job, front)

    def run_worker(self) -> NoReturn:
        """Do each job that rank 0 announces."""
        while True:
            self._emit(Progress(Phase.IDLE))
            job: Job = self._group.broadcast(None, Job)
            if isinstance(job, PreparedRequest):
                job.request.logprobs = None  # Only rank 0's records are read.
                with suppress(Failure):  # Rank 0 meets the same one, and tells the client.
                    self.generate(job, deliver=lambda _: None)
            elif isinstance(job, AdvanceWarmup):
                self._model.warmup.advance()
            else:
                run_on_this_rank(self._model, job)

    def generate(
        self,
        prepared: PreparedRequest,
        deliver: Callable[[Snapshot | Token], None],
        wants_cancel: Callable[[], bool] = lambda: False,
    ) -> None:
        """Write one reply, and pass its records to `deliver`. The last of them is the finished reply."""
        model, sent_at = self._model, prepared.request.sent_at
        with failing_alone("Starting the reply"):
            sequence = Sequence(prepared, model.description, model.vocabulary)
        with (
            model.backend.running_the_model(),
            self._surviving_model_faults(),
            self._decoder(sequence, prepared.uses_beams) as launches,
            Lockstep(self._group, wants_cancel) as lockstep,
        ):
            generation = Generation(sequence, launches, lockstep)
            while not sequence.finish_reason:
                for record in generation.step():
                    if isinstance(record, Progress):
                        self._emit(record)
                    else:
                        deliver(record)
        with failing_alone("Ending the reply"):
            deliver(sequence.final_snapshot(model.compiles.since(sent_at), model.compiles.seconds_since(sent_at)))

    def _warm_up_until_a_job(self, front: FrontLink) -> Generate | Ask:
        warmup = self._model.warmup
        while shapes_left := len(warmup.pending):
            with suppress(queue.Empty):
                return front.jobs.get(timeout=_IDLE_SECONDS)
            self._announce(AdvanceWarmup())
            warmup.advance()
            if len(warmup.pending) < shapes_left:
                compile_cache.record_contents()
        return front.jobs.get()

    @contextmanager
    def _surviving_model_faults(self) -> Iterator[None]:
        """On one rank, an error in the forward pass costs only that reply and the cache.

        In a group it is fatal, since the other ranks may be waiting in a collective.
        """
        try:
            yield
        except NonFiniteOutput as error:  # Other ranks may not have met it, so this one searches only its own shards.
            raise NonFiniteOutput(first_non_finite_weight(self._model.module, ControlGroup())) from error
        except Exception as error:
            if isinstance(error, Failure) or self._group.size > 1:
                raise
            problem = describe(error, "The model")
            if runner := self._model.warmup.runner:
                runner.cache.reset()
            raise Failure.of(problem) from error

    @contextmanager
    def _decoder(self, sequence: Sequence, uses_beams: bool) -> Iterator[Launches]:
        """Choose what launches the steps of a reply, and watch it for compiles."""
        model = self._model
        if model.warmup.runner and not uses_beams:
            with model.compiles.none_expected("reply"), static_decoder.decode(model.warmup, sequence) as launches:
                yield launches
            return
        if uses_beams and model.backend.compiles_eager_ops:
            notice = (
                f"Beam search goes through generate(), so on a {model.backend.name} it compiles at every new length."
            )
            sequence.reply.notices.append(notice)
        generate = custom_generate if custom_generate.is_installed(model.module) else hf_generate
        decode, what = (beam_search.decode, "beam search") if uses_beams else (generate.decode, "generate()")
        with (
            model.compiles.expected("eager", what, "generate() meets a new shape at each token"),
            closing(decode(model.module, sequence)) as launches,
        ):
            yield launches

    def _reply(self, wanted: Generate, front: FrontLink) -> None:
        self._emit(Progress(Phase.PREFILL, "Reading the prompt"))
        try:
            with failing_alone("Building the prompt"):
                prepared = request.prepare(wanted, self._model.description, self._model.vocabulary)
            if custom_generate.is_installed(self._model.module):
                custom_generate.require_supported(prepared)
            self._announce(prepared)
            self.generate(prepared, front.send, wants_cancel=lambda: front.cancelled_id == wanted.id)
        except Failure as failure:
            front.send(Refused(wanted.id, failure.problem))

    def _announce(self, job: Job) -> None:
        self._group.broadcast(job, Job)
