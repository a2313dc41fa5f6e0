"""Lets the user write the prompt in their own editor."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from textual.app import App

from tpuchat import files
from tpuchat.errors import BadInput
from tpuchat.tui.widgets.prompt import Prompt

_POLL_SECONDS = 0.1
_SECONDS_TO_EXIT = 2  # How long the editor gets to write its recovery file before it is killed.
_ENDINGS = (signal.SIGHUP, signal.SIGTERM)
_FOR_THE_EDITOR = (signal.SIGINT, signal.SIGQUIT)  # Ctrl+C and Ctrl+\ reach both processes.


def edit_prompt(app: App[Any], prompt: Prompt, on_hangup: Callable[[], None]) -> None:
    """Open the prompt's text in the editor, and put back what the user saves.

    The event loop stands still meanwhile, and so do its signal handlers. If the terminal closes, this calls
    `on_hangup`, which must end the process: Textual would wait forever to draw on a terminal that is gone. After a
    SIGTERM, this closes the editor and returns, and then the app's own handler runs.
    """
    command = _command()
    with _noting_signals() as received, app.suspend():
        failure = None
        try:
            prompt.put(_edited(prompt.whole_text, command, received))
        except Exception as error:  # Textual does not take the terminal back if this block raises.
            failure = error
        if _ending(received) == signal.SIGHUP:
            on_hangup()
    if failure:
        raise failure


def _command() -> list[str]:
    typed = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip() or "vi"
    try:
        return shlex.split(typed)
    except ValueError as error:
        raise BadInput(f"Cannot run the editor {typed}: {error}.", "Check $VISUAL and $EDITOR.") from error


def _edited(text: str, command: list[str], received: set[int]) -> str:
    """Return the text as the editor last saved it, even if the editor had to be closed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        draft = files.write_new(Path(folder, "prompt.md"), text)
        try:
            status = _wait_for(subprocess.Popen([*command, draft]), received)
        except OSError as error:
            raise BadInput(f"Cannot run {command[0]}: {error.strerror}.", "Check $VISUAL and $EDITOR.") from error
        if status and not _ending(received):
            cause = f"{command[0]} failed with status {status}, so the prompt is unchanged."
            raise BadInput(cause, "Check $VISUAL and $EDITOR.")
        return files.read_text(draft).rstrip("\n")


def _wait_for(editor: subprocess.Popen[bytes], received: set[int]) -> int:
    """Return the editor's exit status. If the app has to end first, close the editor."""
    while not (ending := _ending(received)):
        with suppress(subprocess.TimeoutExpired):
            return editor.wait(_POLL_SECONDS)
    editor.send_signal(ending)
    with suppress(subprocess.TimeoutExpired):
        return editor.wait(_SECONDS_TO_EXIT)
    editor.kill()
    return editor.wait()


def _ending(received: set[int]) -> signal.Signals | None:
    """Return the signal that ends the app, if any. A closed terminal counts as SIGHUP, which may never be passed on."""
    if not os.isatty(0):
        return signal.SIGHUP
    return next((ending for ending in _ENDINGS if ending in received), None)


@contextmanager
def _noting_signals() -> Iterator[set[int]]:
    """Collect the signals that arrive in the block. The event loop still learns of them, through its wake-up socket."""
    received: set[int] = set()
    before = {
        number: signal.signal(number, lambda number, _: received.add(number)) for number in _ENDINGS + _FOR_THE_EDITOR
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
