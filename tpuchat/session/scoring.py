"""Scoring documents with the engine: one model, one model against another, or every checkpoint of a run.

The engine holds one model at a time. So the other side, which `against` describes, goes first. Its likeliest tokens at
each position wait in a temporary file until the main model has been loaded.
"""

import asyncio
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from tpuchat.config import fields
from tpuchat.config.settings import Settings, Values
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.options import EngineOptions, Templating
from tpuchat.protocol.queries import Document, Encode, Encoded, ScoreWindows, TopTokens, Window, WindowScore
from tpuchat.protocol.records import Loaded
from tpuchat.session import sides, windows
from tpuchat.session.scores import KL_TOP_TOKENS, Against, Checkpoint, Score, ScoredDocument
from tpuchat.session.session import Session
from tpuchat.session.windows import Windowing
from tpuchat.text import plural

_CHARACTERS_AT_ONCE = 200_000
_Item = TypeVar("_Item")


class Progress(NamedTuple):
    label: str  # Of the model that is being scored.
    done: int  # In tokens.
    total: int


class Scoring:
    """Scores the same documents with one side after another. The engine is left with the last side's settings."""

    def __init__(
        self,
        session: Session,
        documents: list[Document],
        windowing: Windowing,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self._session, self._documents, self._windowing, self._on_progress = session, documents, windowing, on_progress

    async def of_model(self, against: Values) -> Score:
        """Score the session's model. `against` has the settings of a side to compare it with, or is empty."""
        settings = self._session.settings
        with tempfile.TemporaryFile() as file:
            reference = await self._reference(against, file)
            return await self._score(settings, _named_settings(against), reference)

    async def of_run(
        self, checkpoints: list[Checkpoint], against: Values, on_scored: Callable[[Checkpoint], None] = lambda _: None
    ) -> list[Checkpoint]:
        """Score each checkpoint. One that cannot be loaded or scored gets a problem, and the rest go on."""
        if against and "model" not in against:
            raise BadInput("A run's checkpoints can be compared only with one model.", "Name it, such as their base.")
        settings, results = self._session.settings, []
        with tempfile.TemporaryFile() as file:
            reference = await self._reference(against, file, may_be_current=True)  # The app may have their base loaded.
            for checkpoint in checkpoints:
                try:
                    side = settings.changed({"model": checkpoint.model, "adapter": None})
                    checkpoint = checkpoint._replace(score=await self._score(side, [], reference))
                except Failure as failure:
                    checkpoint = checkpoint._replace(problem=failure.problem)
                results.append(checkpoint)
                on_scored(checkpoint)
        return results

    async def _reference(self, against: Values, file: IO[bytes], may_be_current: bool = False) -> "_Reference | None":
        if not against:
            return None
        for name in against:
            if fields.find(name).owner not in (EngineOptions, Templating):
                fix = "Compare with another model, or with a setting such as dtype=float32 or quantize=int8."
                raise BadInput(f"Scoring does not use the setting {name}.", fix)
        side = await sides.other_side(self._session, against, may_be_current)
        try:
            reference = _Reference(await self._encode(side, _named_settings(against)), file)
            await self._run(reference.score, reference.save)
        except Failure as failure:
            given = " ".join(str(value) if name == "model" else f"{name}={value}" for name, value in against.items())
            cause = f"The other side, {given}, failed. {failure.problem.cause}"
            raise Failure.of(replace(failure.problem, cause=cause)) from failure
        return reference

    async def _score(self, settings: Settings, named: list[str], reference: "_Reference | None") -> Score:
        score = await self._encode(settings, named)
        if reference is None:
            await self._run(score)
        elif obstacle := _why_not_comparable(score, reference.score):
            await self._run(score)
            score.notices.append(obstacle)
            score.against = Against(reference.score, None, None)
        else:
            await self._run(score, compare_with=reference.read())
            score.against = _compared(score, reference.score)
        return score

    async def _encode(self, settings: Settings, named: list[str]) -> Score:
        """Load a side and tokenize the documents, which gives a score that has no losses yet."""
        session = self._session
        await session.controller.use(settings)
        setup = self._loaded().setup
        window, stride = self._windowing.within(setup.context)
        in_effect = asdict(setup) | {"tp": setup.tp_size, "quantize": setup.quantize or "off"}
        values = asdict(settings.engine) | asdict(settings.templating) | in_effect
        differences = [f"{name}={'default' if values[name] is None else values[name] or 'off'}" for name in named]
        label = " · ".join([session.names.with_adapter(setup), *differences])
        score, template = Score(label, setup, window, stride, [], []), settings.read_template()
        for batch in _batches(self._documents, lambda document: document.characters, _CHARACTERS_AT_ONCE):
            answers = await session.client.ask(Encode(batch, settings.templating, template), list[Encoded])
            for document, encoded in zip(batch, answers, strict=True):
                score.documents.append(_unscored(document, encoded))
                score.notices += [notice for notice in encoded.notices if notice not in score.notices]
        if not score.tokens:
            cause = "There is nothing to score, since a text's first token has nothing to be predicted from."
            raise BadInput(cause, "Give a longer text.")
        if empty := [document.where for document in score.documents if not document.positions]:
            score.notices.append(f"Skipped {plural(len(empty), 'record')} with no token to predict, first {empty[0]}.")
        return score

    async def _run(
        self,
        score: Score,
        save_top: Callable[[TopTokens], None] | None = None,
        compare_with: Iterator[TopTokens] | None = None,
    ) -> None:
        """Fill in the losses. Short windows go together, and the engine takes other requests between the queries."""
        loaded, done = self._loaded(), 0
        self._on_progress(Progress(score.label, done, score.tokens))
        for batch in _batches(_windows_of(score), lambda pair: len(pair[1].ids), score.window):
            asked = [Window(one.ids, one.targets, next(compare_with) if compare_with else None) for _, one in batch]
            query = ScoreWindows(asked, score.window, KL_TOP_TOKENS if save_top else 0)
            answers = await self._session.client.ask(query, list[WindowScore])
            if self._session.engine.loaded is not loaded:
                raise Failure("The model was loaded again while it was being scored.", "Score it again.")
            for (document, _), answer in zip(batch, answers, strict=True):
                _add(document, answer)
                done += len(answer.losses)
                if save_top and answer.top:
                    save_top(answer.top)
            self._on_progress(Progress(score.label, done, score.tokens))

    def _loaded(self) -> Loaded:
        if not (loaded := self._session.engine.loaded):
            raise Failure("The model was unloaded while it was being scored.", "Score it again.")
        return loaded


async def checkpoints_of(model: str | None) -> list[Checkpoint]:
    """Return the checkpoints in a training run's folder, and last the model at its top. Other models have none."""
    from tpuchat.catalog.runs import checkpoints_of_run  # Importing it here keeps it from delaying the first paint.

    return [Checkpoint(*one) for one in await asyncio.to_thread(checkpoints_of_run, model)] if model else []


class _Reference:
    """A side that has been scored, with its likeliest tokens for each window."""

    def __init__(self, score: Score, file: IO[bytes]) -> None:
        self.score, self._file = score, file
        self._sizes: list[int] = []

    def save(self, top: TopTokens) -> None:
        self._sizes.append(self._file.write(msgspec.msgpack.encode(top)))

    def read(self) -> Iterator[TopTokens]:
        self._file.seek(0)
        return (msgspec.msgpack.decode(self._file.read(size), type=TopTokens) for size in self._sizes)


def _named_settings(against: Values) -> list[str]:
    """Return the settings that both labels are to show. A label begins with the model and adapter anyway."""
    return [name for name in against if name not in ("model", "adapter")]


def _unscored(document: Document, encoded: Encoded) -> ScoredDocument:
    """Arrays and shared strings keep a token's record to about 40 bytes."""
    ids, positions, texts = array("i", encoded.ids), array("i", encoded.scored), list(map(sys.intern, encoded.texts))
    is_chat = not isinstance(document.content, str)
    return ScoredDocument(document.where, ids, texts, positions, encoded.scored_bytes, encoded.starts_with_bos, is_chat)


def _add(document: ScoredDocument, answer: WindowScore) -> None:
    document.losses.extend(answer.losses)
    document.guess_ids.extend(answer.guess_ids)
    document.guesses.extend(map(sys.intern, answer.guesses))
    document.guess_logprobs.extend(answer.guess_logprobs)
    document.kl.extend(answer.kl)


def _windows_of(score: Score) -> Iterator[tuple[ScoredDocument, Window]]:
    for one in score.documents:
        for window in windows.cut(one.ids, one.positions, score.window, score.stride, one.starts_with_bos):
            yield one, window


def _why_not_comparable(score: Score, other: Score) -> str | None:
    missing = "so there is no KL divergence or top-token agreement"
    for ours, theirs in zip(score.documents, other.documents, strict=True):
        if (ours.ids, ours.texts, ours.positions) != (theirs.ids, theirs.texts, theirs.positions):
            return (
                f"The two sides have different tokenizers or chat templates: they read {ours.where} as different "
                f"tokens, {missing}. Compare their bits per byte, since loss and perplexity depend on the tokens."
            )
    shorter = min(score.window, other.window)
    if score.window != other.window and any(len(document.ids) > shorter for document in score.documents):
        sizes = f"{score.window:,} and {other.window:,} tokens"
        return f"The two sides read windows of {sizes}, {missing}. Give both a window of {shorter}."
    return None


def _compared(score: Score, other: Score) -> Against:
    ours, theirs = (chain.from_iterable(one.guess_ids for one in side.documents) for side in (score, other))
    agreeing = sum(one == two for one, two in zip(ours, theirs, strict=True))
    return Against(other, sum(sum(one.kl) for one in score.documents) / score.tokens, agreeing / score.tokens)


def _batches(items: Iterable[_Item], size_of: Callable[[_Item], int], limit: int) -> Iterator[list[_Item]]:
    """Group neighbours whose sizes add up to at most `limit`. An item that is larger goes alone."""
    batch: list[_Item] = []
    total = 0
    for item in items:
        if batch and total + size_of(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch
