"""`tpuchat serve` offers the loaded model to other programs, as an OpenAI-compatible endpoint."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from typing import Any, NoReturn

import click

from tpuchat import chips
from tpuchat.cli import flags, output
from tpuchat.cli.running import Reporter
from tpuchat.errors import BadInput, Failure
from tpuchat.serve import address
from tpuchat.serve.endpoint import Endpoint
from tpuchat.serve.served_model import model_id
from tpuchat.serve.traffic import RequestRecord
from tpuchat.session.session import Observer, Session
from tpuchat.text import format_speed


@click.command("serve")
@click.argument("model", required=False)
@click.option("--listen", metavar="HOST:PORT", default=address.DEFAULT, help="Where to listen", show_default=True)
@click.option("--host", hidden=True)  # Other servers have it, so it gets an answer of its own.
@flags.keep_flag
@flags.for_settings(*flags.ENGINE, *flags.SLICE, *flags.SAMPLING, "drafting", "watermark", *flags.TEMPLATING)
def command(listen: str, host: str | None, keep: bool, **options: Any) -> None:
    """Serve the model as an OpenAI-compatible endpoint, until Ctrl+C.

    With no MODEL, it shares the running engine. The key is TPUCHAT_API_KEY, or one that tpuchat makes and keeps.
    Sampling and template flags are the defaults for requests that do not set them.
    """
    settings = flags.to_settings(options)
    is_a_slice = settings.engine.hosts or len(chips.slice_hosts(os.environ)) > 1
    if host or (options["port"] and not is_a_slice):
        wanted = f"{host or '127.0.0.1'}:{options['port'] or 8000}"
        cause = "The endpoint's address is not set by --host or --port. --port is where the hosts of a slice meet."
        raise BadInput(cause, f"Give --listen {wanted}")
    settings.read_template()
    endpoint = Endpoint(address.Address.parse(listen), on_request_end=_log)
    if warning := endpoint.listener.warning:
        output.note(warning)

    reporter = Reporter(logs_routine_activity=False)
    reporter.session = session = Session(settings, reporter, keep_warm=keep, saves=False)
    asyncio.run(_serve(endpoint, session, keep))


async def _serve(endpoint: Endpoint, session: Session, keep: bool) -> None:
    """Serve until Ctrl+C, SIGTERM or a failure of the engine. Requests that come while the model loads wait for it."""
    serving = asyncio.create_task(_load_and_keep_loaded(endpoint, session))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    endpoint.start(session, lambda: session.settings)
    try:
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()
    finally:
        serving.cancel()
        await endpoint.stop()
        session.observer = Observer()
        await session.close(keep)
        output.progress("")


async def _load_and_keep_loaded(endpoint: Endpoint, session: Session) -> NoReturn:
    """Start the ranks again after each crash. Raise Failure if the engine is stopped, or cannot load the model."""
    await session.start()
    _print_how_to_connect(endpoint, model_id(await session.client.wait_until_loaded()))
    while True:
        problem = await session.client.wait_until_failed()
        if session.engine.is_exiting or not session.client.is_attached:
            raise Failure.of(problem)
        output.note(f"{problem.cause} Starting the engine again.")
        await session.controller.restart()
        await session.client.wait_until_loaded()


def _print_how_to_connect(endpoint: Endpoint, model: str) -> None:
    output.progress("")
    output.report(f"Serving {model} at {endpoint.listener.base_url}")
    output.report("For a client on this host:")
    output.report(f"  export OPENAI_BASE_URL={endpoint.listener.base_url}")
    output.report(f"  export OPENAI_API_KEY={endpoint.key.shell_word}")
    output.report("For a client on your own machine, first run there:")
    output.result(f"  {endpoint.listener.ssh_command}")


def _log(record: RequestRecord) -> None:
    """Print one line for a request, with nothing of its prompt."""
    parts = [f"{record.state} in {record.seconds:.2f} s"]
    if record.prompt_tokens:
        parts.append(f"{record.prompt_tokens:,} + {record.completion_tokens:,} tokens")
    if record.tokens_per_s:
        parts.append(format_speed(record.tokens_per_s))
    with suppress(OSError):  # A closed terminal or a full disk is no reason to fail a request.
        output.note(f"{time.strftime('%H:%M:%S')} {record.path} {', '.join(parts)}. {record.remark}".strip())
