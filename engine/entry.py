"""Where the launcher and the ranks begin. Each ties its life to its parent's before it spends seconds on imports."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tpuchat import logs
from tpuchat.engine import environment, lifetime
from tpuchat.engine.failures import describe
from tpuchat.engine.front_link import FrontLink
from tpuchat.protocol.messages import Notice, Phase, Progress
from tpuchat.protocol.options import EngineOptions


def run_launcher(options: EngineOptions) -> None:
    logs.start_logging("launcher")
    front = FrontLink()
    try:
        front.send(Progress(Phase.STARTING, "Importing torch"))
        for notice in environment.prepare(options):
            front.send(Notice(notice))
        with _collector_paused():
            from tpuchat.engine.startup import launch

        front.exit(launch(options, front))
    except Exception as error:
        front.exit(describe(error, "The engine"))


def run_rank() -> None:
    logs.start_logging(f"rank {os.environ['RANK']}")
    with _collector_paused():
        from tpuchat.engine.distributed import worker

    worker.main()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """torch and transformers make many objects that live forever. Searching them for garbage slows their import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    lifetime.die_with_parent()
    if sys.argv[1:]:  # The front passes the options. They are popped, since torch_tpu parses sys.argv.
        run_launcher(msgspec.json.decode(sys.argv.pop(), type=EngineOptions))
    else:
        run_rank()
