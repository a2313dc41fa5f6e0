"""Starts and stops the HTTP server, inside the event loop of whoever owns the session."""

import asyncio
from collections.abc import Callable
from importlib.util import find_spec

from tpuchat.config.settings import Settings
from tpuchat.errors import Failure, install_hint
from tpuchat.serve import key
from tpuchat.serve.address import Address, Listener
from tpuchat.serve.traffic import RequestRecord, Traffic
from tpuchat.session.session import Session

_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle connection, so that none reuses one just as we close it.
_STOP_SECONDS = 1  # How long the clients get to take their errors.


class Endpoint:
    """The HTTP server. Creating it binds the port and loads the key, and `start` begins to answer requests."""

    def __init__(self, address: Address, on_request_end: Callable[[RequestRecord], None] = lambda _: None) -> None:
        if not (find_spec("starlette") and find_spec("uvicorn")):
            raise Failure("The endpoint needs the serve extra.", install_hint("serve"))
        self.key = key.load()
        self.listener = Listener(address)
        self.traffic = Traffic(on_request_end)
        self._serving: asyncio.Task[None] | None = None

    def start(self, session: Session, get_settings: Callable[[], Settings]) -> None:
        """`get_settings` gives the defaults of each request."""
        self._serving = asyncio.create_task(self._serve(session, get_settings))

    async def stop(self) -> None:
        """Cancel the requests, and close the port and every connection."""
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        self.listener.socket.close()

    async def _serve(self, session: Session, get_settings: Callable[[], Settings]) -> None:
        import uvicorn  # These need the serve extra, which __init__ has checked for.

        from tpuchat.serve.routes import Routes

        routes = Routes(session, get_settings, self.key, self.traffic)
        config = uvicorn.Config(
            routes,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        # Server.serve() would take over the signals, which belong to the app or the command, so these are its steps.
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([self.listener.socket])
        try:
            await server.main_loop()
        finally:
            routes.stop()
            if requests := list(server.server_state.tasks):
                await asyncio.wait(requests, timeout=_STOP_SECONDS)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await server.shutdown([self.listener.socket])
