"""`tpuchat score` measures a model's loss on a text or a dataset."""

from pathlib import Path
from typing import Any

import click

from tpuchat.cli import arguments, flags, inputs, output, score_report
from tpuchat.cli.running import Reporter, with_engine
from tpuchat.config import datasets
from tpuchat.errors import Failure
from tpuchat.session.scores import Checkpoint, Score, best_of
from tpuchat.session.scoring import Progress, Scoring, checkpoints_of
from tpuchat.session.session import Session
from tpuchat.session.sides import parse_side
from tpuchat.session.windows import Windowing


@click.command("score")
@click.argument("file", type=flags.FILE)
@click.option("-m", "--model", help="A Hub id, a folder, or a training run's folder of checkpoints")
@click.option(
    "--against",
    metavar="MODEL|NAME=VALUE",
    multiple=True,
    help="Compare with another model, or with other settings such as quantize=int8 (repeats)",
)
@click.option("--window", type=arguments.count, metavar="N", help="Tokens read at once (default: 2048, or the context)")
@click.option("--stride", type=arguments.count, metavar="N", help="New tokens in each later window (default: all)")
@click.option("--limit", type=arguments.count, metavar="N", help="Score only the first N records")
@click.option("--no-checkpoints", is_flag=True, help="In a run's folder, score only the model at its top")
@flags.keep_flag
@output.json_flag
@flags.for_settings(*flags.ENGINE, *flags.SLICE, *flags.TEMPLATING)
def command(
    file: Path,
    against: tuple[str, ...],
    window: int | None,
    stride: int | None,
    limit: int | None,
    no_checkpoints: bool,
    keep: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure loss and perplexity on a text or a dataset.

    FILE is text, or JSON Lines with `text` or `messages`, and - reads standard input. In a chat, only the assistant's
    tokens count.
    """
    settings, other, windowing = flags.to_settings(options), parse_side(against), Windowing(window, stride)
    source, name = inputs.read_file_or_stdin(file, datasets.MAX_FILE_BYTES)
    documents = datasets.parse_documents(source, name)[:limit]
    windowing.check()

    async def work(session: Session, reporter: Reporter) -> tuple[Score | list[Checkpoint], list[str]]:
        def show(progress: Progress) -> None:
            reporter.show_progress(f"Scoring {progress.label}: {progress.done:,}/{progress.total:,} tokens")

        scoring = Scoring(session, documents, windowing, show)
        checkpoints = await checkpoints_of(settings.engine.model) if options["model"] and not no_checkpoints else []
        return await (scoring.of_run(checkpoints, other) if checkpoints else scoring.of_model(other)), reporter.notices

    result, notices = with_engine(settings, keep, work)
    if isinstance(result, list) and not best_of(result) and (problem := result[0].problem):
        raise Failure.of(problem)
    for notice in score_report.notices_of(result):
        output.note(notice)
    if as_json:
        output.print_json(score_report.as_json(result) | {"notices": notices + score_report.notices_of(result)})
    elif isinstance(result, list):
        score_report.print_run(result)
    else:
        score_report.print_score(result)
