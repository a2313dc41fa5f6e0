"""`tpuchat diff` shows what changed between two checkpoints."""

import shutil
from typing import Any

import click

from tpuchat import text
from tpuchat.cli import flags, output
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.protocol.diff import Diff
from tpuchat.session import diff_wording
from tpuchat.session.change_map import ChangeMap

_MOST_LISTED = 10


@click.command("diff")
@click.argument("checkpoints", nargs=-1, metavar="[BEFORE] AFTER")
@click.option("--base", metavar="MODEL", help="The model that adapters go on, in place of the one that they name")
@click.option("--base-revision", metavar="TEXT", help="A branch, tag or commit of --base on the Hub")
@click.option("--before-revision", metavar="TEXT", help="A branch, tag or commit of BEFORE on the Hub")
@click.option("--after-revision", metavar="TEXT", help="A branch, tag or commit of AFTER on the Hub")
@output.json_flag
@flags.for_settings("trust_remote_code")
def command(checkpoints: tuple[str, ...], as_json: bool, trust_remote_code: bool | None, **options: Any) -> None:
    """Show what changed between two checkpoints. Needs no chip.

    Either may be an adapter. An adapter alone is compared with its base.
    """
    if len(checkpoints) not in (1, 2):
        raise click.UsageError("Name two checkpoints, BEFORE and AFTER, or one adapter.")
    before = checkpoints[0] if len(checkpoints) == 2 else None
    trusted = flags.to_settings({"trust_remote_code": trust_remote_code}).engine.trust_remote_code
    load_backend_only_for("cpu")
    with output.library_noise_logged() as show_progress:
        from tpuchat.engine.inspect.diff.comparison import Comparison, Request

        request = Request(before=before, after=checkpoints[-1], trust_remote_code=trusted, **options)
        comparison = Comparison(
            request, lambda done, total: show_progress(f"Downloading {text.size(done)} of {text.size(total)}")
        )
        diff = comparison.run(lambda share: show_progress(f"Comparing the weights, {share:.0%}"))
    output.progress("")
    for notice in diff.notices:
        output.note(notice)
    if as_json:
        output.print_json(diff)
    else:
        print_diff(diff, shutil.get_terminal_size((120, 24)).columns)


def print_diff(diff: Diff, width: int) -> None:
    output.print_table([("Before", diff.before), ("After", diff.after), ("Weights", diff_wording.summary(diff))])
    change_map = ChangeMap(diff)
    if ranked := change_map.ranked():
        _print_map(change_map, width)
        rows = [(cell.name, diff_wording.headline(cell)) for cell in ranked[:_MOST_LISTED]]
        _print_section("Largest changes", rows)
    for title, names in (("Added", diff.added), ("Removed", diff.removed)):
        if names:
            output.report(f"\n{title}: {text.listing(names, most=_MOST_LISTED)}")
    for title, rows in diff_wording.config_sections(diff):
        _print_section(title, rows)
    _print_section("Tokenizer", diff_wording.tokenizer(diff), diff_wording.if_empty(diff))
    output.report("\nChat template" + ("" if diff.chat_template else f": {diff_wording.if_empty(diff)}"))
    for line in diff.chat_template:
        output.report(f"  {line}")


def _print_map(change_map: ChangeMap, width: int) -> None:
    for block in change_map.blocks(width):
        output.report(f"\n{block.header}" if block.layers else "")
        for row in block.rows:
            cells = "".join(block.fill(change_map.symbol(cell)) for cell in row.cells)
            output.report(f"{block.label(row.label)}{cells} {row.total}".rstrip())
    output.report("\n" + "   ".join(f"{symbols} {meaning}" for symbols, meaning in change_map.legend()))


def _print_section(title: str, rows: diff_wording.Rows, if_empty: str = "unchanged") -> None:
    output.report(f"\n{title}" + ("" if rows else f": {if_empty}"))
    output.print_table((f"  {label}", value) for label, value in rows)
