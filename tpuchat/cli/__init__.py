"""The `tpuchat` command. Each subcommand is a module, imported only when it is asked for."""

import errno
import importlib
import io
import os
import sys
from contextlib import suppress

import click

import tpuchat
from tpuchat import logs
from tpuchat.cli.output import print_error
from tpuchat.protocol.records import Problem

_COMMANDS = (
    "chat",
    "ask",
    "serve",
    "engine",
    "plan",
    "worker",
    "doctor",
    "selftest",
    "cache",
    "inspect",
    "check",
    "diff",
    "score",
    "compare",
    "activations",
    "attention",
    "models",
    "history",
    "bench",
)


class _Commands(click.Group):
    """Imports each subcommand on demand, and runs `chat` if the arguments name no subcommand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"tpuchat.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        names_a_command = args and args[0] in (*_COMMANDS, "--help", "-h", "--version")
        return super().parse_args(ctx, args if names_a_command else ["chat", *args])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(tpuchat.__version__, message="tpuchat %(version)s")
def cli() -> None:
    """Chat with a Hugging Face model on a TPU, a GPU or a CPU.

    `tpuchat [MODEL]` opens the app. `tpuchat chat --help` lists its options.
    """


def main() -> None:
    """Run the command, and turn every error into a short message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A bare SSH session may have an ASCII locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = cli.main(prog_name="tpuchat", standalone_mode=False) or 0
        sys.stdout.flush()
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        status = 1
    except Exception as error:
        problem = _problem_of(error)
        with suppress(OSError):
            print_error(problem)
        status = 2 if problem.bad_input else 1
    _drop_unwritable_output()
    sys.exit(status)


def _problem_of(error: Exception) -> Problem:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
        return Problem(f"Cannot write the output: {error.strerror}.", "Free some space, or send it elsewhere.")
    return logs.client_problem(error)


def _drop_unwritable_output() -> None:
    """Redirect a stream that cannot be flushed, or Python would try again at exit and change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
