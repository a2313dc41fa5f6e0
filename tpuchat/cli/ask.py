"""`tpuchat ask` prints one reply, for scripts and pipes."""

import asyncio
import signal
import sys
from pathlib import Path
from typing import Any

import click

from tpuchat.cli import flags, inputs, output
from tpuchat.cli.ask_prompts import answer_file
from tpuchat.config.transcripts import read_turns
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol import messages as m
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session import results
from tpuchat.session.session import Observer, Session
from tpuchat.session.wording import advice_on_ending, describe_compile
from tpuchat.store.history import Message
from tpuchat.text import one_line


@click.command("ask")
@click.argument("prompt", required=False)
@flags.model_flag
@click.option("--prompts", type=flags.FILE, metavar="FILE", help="Answer each line, or each JSON Lines record")
@click.option("--no-save", is_flag=True, help="Leave the history alone")
@output.json_flag
@flags.for_chatting
def command(
    prompt: str | None,
    prompts: Path | None,
    messages: Path | None,
    resume: bool,
    no_save: bool,
    keep: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Print one reply. Piped input is the prompt, or goes before it."""
    settings = flags.to_settings(options)
    if prompts:
        if prompt or messages or resume:
            fix = "Put each whole prompt in the file. --system gives them all an instruction."
            raise BadInput("--prompts cannot be used with a PROMPT, --messages or --continue.", fix)
        settings.check_files()
        return answer_file(prompts, settings, keep, as_json)
    text = inputs.with_piped_input(prompt)
    printer = Printer(streams=not as_json)
    printer.session = session = Session(settings, printer, keep_warm=keep, saves=not no_save)
    if resume:
        session.chats.continue_latest()
    if messages:
        session.tree.add_turns(read_turns(messages))
    branch = session.conversation.branch
    if text.strip():
        printer.message = session.send(text)
    elif messages and branch and branch[-1].role != "system":
        printer.message = session.tree.request_reply(branch[-1].id)
    else:
        fix = "Give one as an argument, pipe one in, or end --messages with the user's or the assistant's."
        raise BadInput("There is no prompt.", fix)
    reply = asyncio.run(printer.wait_for_reply(keep))
    if as_json:
        has_logprobs = session.settings.preferences.logprobs is not None
        chat_id = None if no_save else session.conversation.chat.id
        output.print_json(results.as_json(results.Reply.of(reply, printer.notices, has_logprobs, chat_id)))
    return 130 if printer.interrupted else 0


class Printer(Observer):
    """Streams one reply to stdout, and writes progress and notices to stderr."""

    session: Session
    message: Message

    def __init__(self, streams: bool) -> None:
        self.notices: list[str] = []
        self.interrupted = False
        self._streams = streams
        self._printed = 0  # How many characters of the reply have been printed.
        self._activity = ""
        self._ended = asyncio.Event()
        self._outcome: Reply | Exception = Reply()

    async def wait_for_reply(self, keep: bool) -> Reply:
        """Start the session, wait until the reply ends, and close the session."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._interrupt)
        try:
            await self.session.start()
            await self._ended.wait()
        finally:
            self.session.observer = Observer()
            await self.session.close(keep and not (self.interrupted and self.session.engine.trouble))
            output.progress("")
        if self._printed and not isinstance(self._outcome, OSError):
            output.result("")
        if isinstance(self._outcome, Exception):
            raise self._outcome
        for notice in self._outcome.notices + advice_on_ending(self._outcome):
            self.notice(notice)
        for number, beam in enumerate(self._outcome.beams if self._streams else [], 1):
            output.note(f"Beam {number}, score {beam.score:.4f}: {one_line(beam.text, 200)}")
        return self._outcome

    def engine_changed(self, event: m.StateEvent | None) -> None:
        engine = self.session.engine
        if engine.problem:
            self.session.replies.drop_unsent(engine.problem)
            self._end(Failure.of(engine.problem))
        elif engine.trouble:
            self.notice(engine.trouble.partition(":")[0] + ". Ctrl+C twice ends the engine.")
        elif isinstance(event, m.Compiled):
            if event.compile.rank == 0 or event.compile.unexpected:
                output.note(describe_compile(event.compile))
        elif sys.stderr.isatty():
            if not self._printed:
                output.progress(engine.activity)
        elif isinstance(event, m.Progress) and not engine.loaded and event.activity not in ("", self._activity):
            self._activity = event.activity
            output.note(event.activity)

    def reply_grew(self, message: Message, reply: Reply) -> None:
        if message is not self.message:
            return
        if not self._printed:  # Later ones wait for the end of the reply's last line.
            for notice in reply.notices:
                self.notice(notice)
        if self._streams and len(reply.text) > self._printed:
            if not self._printed:
                output.progress("")
            output.result(reply.text[self._printed :], end="")
            self._printed = len(reply.text)

    def reply_ended(self, message: Message, reply: Reply, refusal: Problem | None) -> None:
        if message is self.message and not self._ended.is_set():
            self.notices += [refusal.cause] if refusal else []  # It is printed once, as the error.
            self.reply_grew(message, reply)
            self._end(Failure.of(refusal) if refusal else reply)

    def failed(self, error: Exception) -> None:
        """Most often stdout or stderr cannot be written, so the reply has no reader."""
        self._end(error)
        self.session.observer = Observer()
        self.session.replies.cancel()

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
            output.note(text)

    def _interrupt(self) -> None:
        """Handle Ctrl+C. The first press cancels the reply, and the second exits without waiting for the engine."""
        if self.interrupted:
            self._end(click.Abort())
        self.interrupted = True
        self.session.replies.cancel()

    def _end(self, outcome: Reply | Exception) -> None:
        if not self._ended.is_set():
            self._outcome = outcome
            self._ended.set()
