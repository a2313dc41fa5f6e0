"""`tpuchat compare` answers a file of prompts with two models or settings, and lists the replies that differ."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from tpuchat.cli import arguments, compare_report, flags, inputs, output
from tpuchat.cli.running import Reporter, with_engine
from tpuchat.config import prompts
from tpuchat.errors import Failure
from tpuchat.session.compare_prompts import PromptComparison
from tpuchat.session.session import Session
from tpuchat.session.sides import parse_side, returning_to_settings


@click.command("compare")
@click.argument("file", type=flags.FILE)
@flags.model_flag
@click.option(
    "--against",
    metavar="MODEL|NAME=VALUE",
    multiple=True,
    required=True,
    help="The other side: a model, or settings such as adapter=off (repeats)",
)
@click.option("--limit", type=arguments.count, metavar="N", help="Answer only the first N prompts")
@flags.keep_flag
@output.json_flag
@flags.for_settings(*flags.ENGINE, *flags.SLICE, *flags.SAMPLING, *flags.DECODING, *flags.TEMPLATING, "system", "raw")
def command(file: Path, against: tuple[str, ...], limit: int | None, keep: bool, as_json: bool, **options: Any) -> None:
    """List the prompts whose replies differ between two models or settings.

    FILE has a prompt on each line, or is JSON Lines with `prompt` or `messages`, and - reads standard input.
    """
    settings, given = flags.to_settings(options), parse_side(against)
    settings.changed(given)  # A bad value is refused before anything loads.
    source, name = inputs.read_file_or_stdin(file, prompts.MAX_FILE_BYTES)
    comparison = PromptComparison(prompts.parse_prompts(source, name)[:limit], given)

    async def work(session: Session, reporter: Reporter) -> list[str]:
        async with returning_to_settings(session) if keep else nullcontext():
            await comparison.run(session, lambda: reporter.show_progress(comparison.activity))
        return reporter.notices

    notices = with_engine(settings, keep, work)
    result_notices = comparison.notices + compare_report.notices_of_replies(comparison)
    for notice in result_notices:
        output.note(notice)
    if as_json:
        output.print_json(compare_report.as_json(comparison) | {"notices": notices + result_notices})
    else:
        compare_report.print_differences(comparison)
    if all(pair.problem for pair in comparison.pairs) and (problem := comparison.pairs[0].problem):
        raise Failure.of(replace(problem, cause=f"No prompt was answered by both sides. {problem.cause}"))
