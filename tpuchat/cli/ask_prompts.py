"""`tpuchat ask --prompts` answers a file of prompts, and prints one line for each."""

import time
from collections import defaultdict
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

    async def work(session: Session, reporter: Reporter) -> list[Problem]:
        await session.controller.use(session.settings)
        problems: list[Problem] = []
        places_by_notice = defaultdict[str, list[str]](list)
        started = time.monotonic()
        for done, record in enumerate(records):
            reporter.show_progress(_progress_bar(done, len(records), len(problems), time.monotonic() - started))
            outcome = await _outcome_of(record, session)
            output.progress("")
            if as_json:
                output.print_json_line(_as_json(record, outcome, settings, reporter.notices))
            else:
                output.result(_as_line(outcome))
            if isinstance(outcome, Problem):
                problems.append(outcome)
            else:
                for notice in outcome.notices + advice_on_ending(outcome):
                    places_by_notice[notice].append(without_file_name(record.where))
        for notice, places in places_by_notice.items():
            which = "Every reply" if len(places) == len(records) else listing(places, most=_PLACES_LISTED).capitalize()
            output.note(f"{which}: {notice}")
        return problems

    if problems := with_engine(settings, keep, work):
        output.note(f"{len(problems):,} of {plural(len(records), 'prompt')} failed.")
        return 2 if all(problem.bad_input for problem in problems) else 1
    return 0


async def _outcome_of(record: Prompt | BadRecord, session: Session) -> Outcome:
    if isinstance(record, BadRecord):
        return record.problem
    outcome = await answer(session, record.turns, session.settings)
    if isinstance(outcome, Problem):
        return Problem(f"There is no reply to {record.where}. {outcome.cause}", outcome.fix, outcome.bad_input)
    return outcome


def _as_json(record: Prompt | BadRecord, outcome: Outcome, settings: Settings, notices: list[str]) -> dict[str, object]:
    if isinstance(outcome, Problem):
        return {"where": record.where, "error": _in_one_line(outcome)}
    reply = results.Reply.of(
        outcome, notices + advice_on_ending(outcome), has_logprobs=settings.preferences.logprobs is not None
    )
    return {"where": record.where, **results.as_json(reply)}


def _as_line(outcome: Outcome) -> str:
    return f"Error: {_in_one_line(outcome)}" if isinstance(outcome, Problem) else outcome.text.translate(_ESCAPES)


def _in_one_line(problem: Problem) -> str:
    return " ".join(str(problem).split())


def _progress_bar(done: int, total: int, failed: int, seconds: float) -> str:
    filled = _BAR_CELLS * done // total
    parts = [f"{'█' * filled}{'░' * (_BAR_CELLS - filled)} {done:,}/{plural(total, 'prompt')}"]
    if failed:
        parts.append(f"{failed:,} failed")
    if done > failed:
        parts.append(f"about {timedelta(seconds=round(seconds / (done - failed) * (total - done)))} left")
    return ", ".join(parts)
