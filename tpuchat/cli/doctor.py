"""`tpuchat doctor` prints the checks of this host."""

from pathlib import Path

import click

from tpuchat.cli import flags, output
from tpuchat.doctor import examine
from tpuchat.doctor.findings import has_error


@click.command("doctor")
@click.option("--env-file", type=flags.FILE, help="Also check a shell script or .env file. It is read, never run")
@output.json_flag
def command(env_file: Path | None, as_json: bool) -> int:
    """Say why the chips can or cannot be used. Exits with 1 if it finds an error."""
    output.progress("Examining this host")
    report = examine(env_file)
    output.progress("")
    if as_json:
        output.print_json(report)
    else:
        output.print_findings(report.findings)
    return int(has_error(report.findings))
