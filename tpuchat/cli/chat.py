import sys
from pathlib import Path
from typing import Any

import click

from tpuchat.cli import flags
from tpuchat.cli.output import note
from tpuchat.config.transcripts import read_turns
from tpuchat.errors import BadInput
from tpuchat.session.session import Observer, Session

_ALTERNATIVES = 5  # For the token view.


@click.command("chat")
@click.argument("model", required=False)
@flags.for_chatting
def command(messages: Path | None, resume: bool, keep: bool, **options: Any) -> int:
    """Open the app (the default). MODEL is a Hub id or a folder."""
    settings = flags.to_settings(options)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("The app needs a terminal.", "Use `tpuchat ask` in scripts and pipes, or `ssh -t`.")
    if settings.preferences.logprobs is None:
        settings = settings.over({"logprobs": _ALTERNATIVES})
    session = Session(settings, Observer())
    if resume:
        session.continue_latest()
    if messages:
        session.add_turns(read_turns(messages))
    from tpuchat.tui.app import ChatApp

    app = ChatApp(session, keep)
    app.run()
    if app.crash:
        raise app.crash
    if app.keep:
        note("The engine is still running. `tpuchat --continue` goes back; `tpuchat engine stop` frees the chips.")
    return 0
