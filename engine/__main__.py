"""The engine's first process. It answers on the socket before it spends seconds importing torch."""

import sys

import msgspec

from tpuchat.engine import environment
from tpuchat.engine.failures import describe
from tpuchat.engine.server.server import Server
from tpuchat.protocol.messages import Notice, Progress
from tpuchat.protocol.options import EngineOptions


def main() -> None:
    environment.start_logging()
    options = msgspec.json.decode(sys.argv.pop(), type=EngineOptions)  # Popped, since torch_tpu parses sys.argv.
    server = Server(options)
    try:
        server.emit(Progress("Importing torch"))
        server.listen()
        for notice in environment.prepare(options):
            server.emit(Notice(notice))
        from tpuchat.engine.startup import launch

        launch(server)
    except Exception as error:
        server.exit(describe(error, "The engine"), status=1)


if __name__ == "__main__":
    main()
