"""`tpuchat selftest` tests this host, and prints a report that can be pasted into a bug report."""

import asyncio
import os
import signal
import socket
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from tpuchat import chips
from tpuchat.cli import flags, output
from tpuchat.client import process
from tpuchat.doctor.findings import MARKS
from tpuchat.selftest import report, runner
from tpuchat.selftest.checks import CHECKS


@click.command("selftest")
@click.option("--tp", type=click.IntRange(1, 4096), help="The size of the group to check (default: all chips)")
@flags.for_settings("device")
@click.option("--check", "only", type=click.Choice(list(CHECKS)), multiple=True, help="Run only this check (repeats)")
@click.option("--timeout", type=click.IntRange(1), default=300, show_default=True, help="Seconds for each check")
@output.json_flag
def command(tp: int | None, only: tuple[str, ...], timeout: int, as_json: bool, **given: Any) -> int:
    """Test this host with random models. Nothing is downloaded. Exits with 1 if a check fails."""
    asked_for = replace(flags.to_settings(given).engine, tp=tp or "auto")
    if (present := chips.on_the_bus()) and asked_for.device in ("auto", "tpu"):
        chips.visible_nodes(present, os.environ)  # This refuses a bad TPU_VISIBLE_DEVICES before any model is built.
    for ending in (signal.SIGHUP, signal.SIGTERM):  # Clean up as after Ctrl+C.
        signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))
    if process.running_pid():
        output.note("Your engine is running, and the checks cannot use its chips. `tpuchat engine stop` frees them.")
    host, versions, checks = report.describe_host(), report.versions(), list[report.Check]()
    if not as_json:
        packages = ", ".join(f"{name} {version}" for name, version in versions.items())
        output.print_table([*host.items(), ("versions", packages)])
        output.report()

    def on_check(check: report.Check) -> None:
        checks.append(check)
        output.progress("")
        if not as_json:
            mark = "-" if check.skipped else MARKS["ok" if check.ok else "error"]
            output.result(f"{mark} {check.name} ({check.seconds:.0f} s): {check.detail}")

    def on_activity(activity: str) -> None:
        output.progress(f"Check {len(checks) + 1} of {len(names)}, {names[len(checks)]}: {activity}")

    names = [name for name in CHECKS if name in only or not only]
    notices = asyncio.run(runner.run_checks(names, asked_for, timeout, on_activity, on_check))
    failed, skipped = sum(not check.ok for check in checks), sum(check.skipped for check in checks)
    if as_json:
        output.print_json(report.Report(host, versions, checks, notices))
    else:
        output.report()
        for notice in notices:
            output.report(f"Notice: {notice}")
        output.result(f"{len(checks) - failed - skipped} passed, {failed} failed, {skipped} skipped.")
    if failed and runner.log_file().exists():
        # The glob stands for the host's name, since this line may get pasted along with the report.
        log = str(runner.log_file()).replace(str(Path.home()), "~", 1).replace(f"run-{socket.gethostname()}", "run-*")
        output.note(f"`tpuchat doctor` may give a fix. The engine's log, which is not anonymous, is {log}")
    return int(failed > 0)
