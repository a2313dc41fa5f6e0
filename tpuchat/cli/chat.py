"""`tpuchat chat` opens the app. It is the default command."""

import dataclasses
import gc
import sys
from pathlib import Path
from typing import Any

import click

from tpuchat.cli import flags
from tpuchat.cli.output import note
from tpuchat.config.templates import read_template
from tpuchat.config.transcripts import read_turns
from tpuchat.errors import BadInput
from tpuchat.session.session import Observer, Session

_ALTERNATIVES = 5  # How many alternatives the app records per token, for the Tokens screen.


@click.command("chat")
@click.argument("model", required=False)
@flags.for_chatting
def command(messages: Path | None, resume: bool, keep: bool, **options: Any) -> int:
    """Open the app (the default). MODEL is a Hub id, a folder or a gs:// URL."""
    settings = dataclasses.replace(flags.to_settings(options), fallback={"logprobs": _ALTERNATIVES})
    read_template(settings.templating.chat_template)  # A mistyped file is refused now, even with --raw.
    settings.read_schema()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("The app needs a terminal.", "Use `tpuchat ask` in scripts and pipes, or `ssh -t`.")
    session = Session(settings, Observer())
    if resume:
        session.chats.continue_latest(prefer_cut_off=True)
    if messages:
        session.tree.add_turns(read_turns(messages))
    # Nearly everything that is allocated at start-up lives as long as the app, so collecting garbage would only delay
    # the first paint. ChatApp.on_ready enables it again.
    gc.disable()
    from tpuchat.tui.app import ChatApp

    app = ChatApp(session, keep)
    marker = session.chats.mark_open_chat()
    app.run()
    if app.crash:
        raise app.crash
    if app.keep:
        note("The engine is still running. `tpuchat --continue` goes back; `tpuchat engine stop` frees the chips.")
        return 0
    marker.quit(has_chatted=bool(session.conversation.messages))
    if session.client.leave_response and session.client.leave_response.engine == "finishing":
        note("The engine is finishing a reply for a client that disconnected. It will then free the chips.")
    return 0
