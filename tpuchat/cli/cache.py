"""`tpuchat cache` shows and clears the compile cache."""

import os
from pathlib import Path

import click

from tpuchat import paths, text
from tpuchat.cli import output
from tpuchat.client import process
from tpuchat.engine import compile_cache
from tpuchat.errors import Failure


@click.group("cache")
def command() -> None:
    """Manage the compile cache, which makes later starts fast."""


@command.command()
@output.json_flag
def size(as_json: bool) -> None:
    """Show where the cache is and how large it is."""
    folder = paths.compile_cache_folder()
    set_by_user = {name: os.environ[name] for name in compile_cache.VARIABLES if name in os.environ}
    if as_json:
        output.print_json({"path": str(folder), "bytes": compile_cache.bytes_in(folder), "set_by_you": set_by_user})
        return
    output.report(f"{text.size(compile_cache.bytes_in(folder))} in {folder}")
    for name, path in set_by_user.items():
        output.report(
            f"{text.size(compile_cache.bytes_in(Path(path)))} in {path}, set by {name}; `clear` leaves it alone"
        )


@command.command()
@output.json_flag
def clear(as_json: bool) -> None:
    """Delete the cache. The next start compiles again."""
    if process.running_pid():
        raise Failure("The engine is running, and may be using the cache.", "Run `tpuchat engine stop` first.")
    folder = paths.compile_cache_folder()
    freed = compile_cache.bytes_in(folder)
    try:
        compile_cache.clear()
    except OSError as error:
        raise Failure(f"Cannot clear {folder}: {error.strerror}.", "Check its permissions.") from error
    if as_json:
        output.print_json({"path": str(folder), "freed_bytes": freed})
    else:
        output.report(f"Freed {text.size(freed)}.")
