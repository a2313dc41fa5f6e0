"""`tpuchat check` lints a checkpoint without loading it."""

from typing import Any

import click

from tpuchat.cli import flags, output
from tpuchat.doctor.findings import has_error
from tpuchat.engine.backends.autoload import load_backend_only_for


@click.command("check")
@click.argument("model")
@click.option("--all", "every", is_flag=True, help="Also check the checkpoints that lie beside a run's final model")
@click.option("--no-download", is_flag=True, help="Leave weights unread if they are not on this host")
@output.json_flag
@flags.for_settings("revision", "trust_remote_code", "adapter", "tokenizer")
def command(every: bool, no_download: bool, as_json: bool, **options: Any) -> int:
    """Find what is wrong with a checkpoint. Needs no chip, and exits with 1 if it finds an error."""
    engine_options = flags.to_settings(options).engine
    load_backend_only_for("cpu")
    output.progress("Reading its config and headers")
    with output.library_noise_logged() as show_progress:
        from tpuchat.engine.inspect.check.run import check

        shown = ""

        def on_progress(activity: str, done: int, total: int) -> None:
            nonlocal shown
            if (line := f"{activity}, {done / total:.0%}" if total else activity) != shown:
                show_progress(shown := line)

        report = check(engine_options, on_progress, download=not no_download, every=every)
    output.progress("")
    if as_json:
        output.print_json(report)
    else:
        output.print_findings(report.findings)
    return int(has_error(report.findings))
