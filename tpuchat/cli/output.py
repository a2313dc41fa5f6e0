"""Printing for commands. Results go to stdout, and progress, notices and errors go to stderr."""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
import msgspec

from tpuchat import logs, paths, plot
from tpuchat.errors import JSON_ERRORS_VARIABLE
from tpuchat.protocol.records import Problem
from tpuchat.text import visible

if TYPE_CHECKING:
    from tpuchat.doctor.findings import Finding

_WIDEST_PARAGRAPH, _WIDEST_PLOT = 100, 72
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON")


def result(text: str, end: str = "\n") -> None:
    """Print text such as a reply: unchanged to a pipe, and with control characters made visible on a terminal."""
    sys.stdout.write((visible(text) if sys.stdout.isatty() else text) + end)
    sys.stdout.flush()


def report(line: str = "") -> None:
    """Print a line for people to read. Control characters are made visible even in a pipe."""
    print(visible(line))


def paragraph(text: str) -> None:
    """Print sentences for people to read, wrapped between words."""
    width = min(shutil.get_terminal_size().columns, _WIDEST_PARAGRAPH)
    report(textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False))


def print_json(value: object) -> None:
    print(_with_controls_escaped(msgspec.json.format(msgspec.json.encode(value)).decode()))


def print_json_line(value: object) -> None:
    line = _with_controls_escaped(msgspec.json.encode(value).decode())
    print(line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029"), flush=True)  # Some readers split there.


def _with_controls_escaped(text: str) -> str:
    """JSON allows unescaped C1 and bidirectional controls. Escaping them keeps the value and is safe on a terminal."""
    if visible(text) == text:
        return text
    return "".join(char if visible(char) == char else f"\\u{ord(char):04x}" for char in text)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_plot(title: str, xs: Sequence[int], ys: Sequence[float | None], height: int, missing: str) -> None:
    """`missing` says what a y of None means."""
    scale = ", on a log scale" if plot.is_logarithmic(ys) else ""
    legend = f" ({plot.MISSING} {missing})" if None in ys else ""
    report(f"{title}{scale}{legend}:")
    for line in plot.plot(xs, ys, min(shutil.get_terminal_size().columns, _WIDEST_PLOT), height):
        report(line.rstrip())


def print_findings(findings: Iterable["Finding"]) -> None:
    from tpuchat.doctor.findings import MARKS  # Every command imports this module, and few need the doctor.

    def show(line: str) -> None:
        if sys.stdout.isatty():  # In a pipe, a finding stays on one line for grep.
            width = shutil.get_terminal_size().columns
            line = textwrap.fill(line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        report(line)

    for finding in findings:
        show(f"{MARKS[finding.level]} {finding.subject}: {finding.message}")
        if finding.fix:  # It is never wrapped, since it may be a command to paste.
            report(f"    {finding.fix}")


def note(text: str) -> None:
    """Print a notice to stderr."""
    progress("")
    click.echo(click.style(visible(text), dim=True), err=True)


def progress(text: str) -> None:
    """Show a line of progress that the next output replaces. It is shown only on a terminal, and "" clears it."""
    if sys.stderr.isatty():
        sys.stderr.write(_progress_line(text))
        sys.stderr.flush()


def _progress_line(text: str) -> str:
    return f"\r\x1b[K{visible(text)[: shutil.get_terminal_size().columns - 1]}"


def print_error(problem: Problem) -> None:
    if JSON_ERRORS_VARIABLE in os.environ:
        click.echo(msgspec.json.encode(problem), err=True)
        return
    progress("")
    click.echo(click.style("Error: ", fg="red", bold=True) + visible(str(problem)), err=True)


@contextmanager
def library_noise_logged() -> Iterator[Callable[[str], None]]:
    """Send what torch and libtpu print, from Python or from C++, to the log.

    It yields a function like `progress`, which still reaches the terminal, or the app if that runs this command.
    """
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with logs.open_to_append(paths.client_log_file()) as log:
        for descriptor in originals:
            os.dup2(log.fileno(), descriptor)

    def show_progress(text: str) -> None:
        if os.isatty(originals[2]):
            os.write(originals[2], _progress_line(text).encode())
        elif text and JSON_ERRORS_VARIABLE in os.environ:
            os.write(originals[2], f"{visible(text)}\n".encode())

    try:
        yield show_progress
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
