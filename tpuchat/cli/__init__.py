"""The `tpuchat` command. Each subcommand is a module, imported only when it is asked for."""

import importlib
import io
import os
import sys
import traceback
from contextlib import suppress

import click

import tpuchat
from tpuchat import paths
from tpuchat.cli.output import print_error
from tpuchat.errors import Failure, summarize

_COMMANDS = ("chat", "ask", "engine", "plan", "worker", "doctor", "cache", "inspect", "models", "history", "bench")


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
        error.show()
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except Failure as failure:
        print_error(failure.problem)
        status = 2 if failure.problem.bad_input else 1
    # The reader has closed the pipe. Redirect stdout, or Python's flush at exit would fail again.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except Exception as error:
        print_error(_log_unexpected(error).problem)
        status = 1
    sys.exit(status)


def _log_unexpected(error: Exception) -> Failure:
    """Write an unexpected error's traceback to the log, and return a Failure that points to it."""
    where = ""
    with suppress(OSError, Failure), paths.client_log_file().open("a") as log:
        traceback.print_exception(error, file=log)
        where = f"The traceback is in {log.name}"
    return Failure(f"tpuchat failed with {type(error).__name__}: {summarize(error)}", where)
