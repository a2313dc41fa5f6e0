"""`tpuchat ask --prompts` answers a file of prompts, and prints one line for each."""

import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from tpuchat.cli import inputs, output
from tpuchat.cli.running import Reporter, with_engine
from tpuchat.config import prompts as prompt_files
from tpuchat.config.prompts import BadRecord, Prompt
from tpuchat.config.settings import Settings
from tpuchat.errors import Failure
from tpuchat.protocol.records import Problem
from tpuchat.session import results
from tpuchat.session.one_off import Outcome, answer
from tpuchat.session.session import Session
from tpuchat.session.wording import advice_on_ending
from tpuchat.text import listing, plural, without_file_name

_BAR_CELLS = 20
_PLACES_LISTED = 10
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def answer_file(file: Path, settings: Settings, keep: bool, as_json: bool) -> int:
    """Return the exit status, which is 0 only if every prompt got a reply."""
    records = prompt_files.parse_records(*inputs.read_file_or_stdin(file, prompt_files.MAX_FILE_BYTES))
    prompts = [record for record in records if isinstance(record, Prompt)]
    if not prompts and isinstance(first := records[0], BadRecord):  # There is nothing to load a model for.
        raise Failure.of(first.problem)
    for notice in prompt_files.notices_of(prompts):
        output.note(notice)

    tally = _Tally(len(records))

    async def work(session: Session, reporter: Reporter) -> None:
        await session.controller.use(session.settings)
        tally.started_at = time.monotonic()
        for record in records:
            reporter.show_progress(tally.progress_bar())
            outcome = await _outcome_of(record, session)
            output.progress("")
            if as_json:
                output.print_json_line(_as_json(record, outcome, settings, reporter.notices))
            else:
                output.result(_as_line(outcome))
            tally.add(record, outcome)

    try:
        with_engine(settings, keep, work)
    finally:
        for line in tally.summary():
            output.note(line)
    if not tally.problems:
        return 0
    return 2 if all(problem.bad_input for problem in tally.problems) else 1


class _Tally:
    """What has become of the records so far."""

    def __init__(self, total: int) -> None:
        self.problems: list[Problem] = []
        self.started_at = time.monotonic()
        self._total, self._done = total, 0
        self._places_by_notice = defaultdict[str, list[str]](list)

    def add(self, record: Prompt | BadRecord, outcome: Outcome) -> None:
        self._done += 1
        if isinstance(outcome, Problem):
            self.problems.append(outcome)
            return
        for notice in outcome.notices + advice_on_ending(outcome):
            self._places_by_notice[notice].append(without_file_name(record.where))

    def progress_bar(self) -> str:
        filled, failed = _BAR_CELLS * self._done // self._total, len(self.problems)
        parts = [f"{'█' * filled}{'░' * (_BAR_CELLS - filled)} {self._done:,}/{plural(self._total, 'prompt')}"]
        if failed:
            parts.append(f"{failed:,} failed")
        if answered := self._done - failed:
            seconds_each = (time.monotonic() - self.started_at) / answered
            parts.append(f"about {timedelta(seconds=round(seconds_each * (self._total - self._done)))} left")
        return ", ".join(parts)

    def summary(self) -> Iterator[str]:
        for notice, places in self._places_by_notice.items():
            which = "Every reply" if len(places) == self._total else listing(places, most=_PLACES_LISTED).capitalize()
            yield f"{which}: {notice}"
        if self.problems:
            yield f"{len(self.problems):,} of {plural(self._total, 'prompt')} failed."
        if 0 < self._done < self._total:
            yield f"Stopped after {self._done:,} of {plural(self._total, 'prompt')}."


async def _outcome_of(record: Prompt | BadRecord, session: Session) -> Outcome:
    if isinstance(record, BadRecord):
        return record.problem
    outcome = await answer(session, record.turns, session.settings)
    if isinstance(outcome, Problem):
        return Problem(f"There is no reply to {record.where}. {outcome.cause}", outcome.fix, outcome.bad_input)
    return outcome


def _as_json(record: Prompt | BadRecord, outcome: Outcome, settings: Settings, notices: list[str]) -> dict[str, object]:
    place: dict[str, object] = {"where": record.where}
    if isinstance(record, Prompt) and isinstance(record.id, str | int):
        place["id"] = record.id
    if isinstance(outcome, Problem):
        return place | {"error": _in_one_line(outcome)}
    reply = results.Reply.of(
        outcome, notices + advice_on_ending(outcome), has_logprobs=settings.preferences.logprobs is not None
    )
    return place | results.as_json(reply)


def _as_line(outcome: Outcome) -> str:
    return f"Error: {_in_one_line(outcome)}" if isinstance(outcome, Problem) else outcome.text.translate(_ESCAPES)


def _in_one_line(problem: Problem) -> str:
    return " ".join(str(problem).split())
