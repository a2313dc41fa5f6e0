"""The loaded model as the endpoint's requests see it: its names, the server's settings, and its tokens."""

from collections.abc import Callable
from http import HTTPStatus

from msgspec.structs import replace

from tpuchat.client.engine_client import EngineClient
from tpuchat.config.settings import Settings
from tpuchat.errors import Failure
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.queries import ListTokenBytes
from tpuchat.protocol.records import Loaded, Setup
from tpuchat.serve.errors import ApiError
from tpuchat.session.requests import request_with
from tpuchat.text import one_line

ANY_MODEL = "default"  # A request with this name takes whichever model is loaded.


def model_id(loaded: Loaded) -> str:
    """Return the name that /v1/models lists and responses carry. With an adapter, it is the adapter's."""
    return loaded.setup.adapter or loaded.options.model or loaded.setup.model


class ServedModel:
    """The model that is loaded now. The routes make a new one each time that the engine loads a model."""

    def __init__(self, client: EngineClient, loaded: Loaded, get_settings: Callable[[], Settings]) -> None:
        self.loaded, self.client = loaded, client
        self.id = model_id(loaded)
        self._get_settings = get_settings
        self._token_bytes: list[bytes] = []

    def require_named(self, name: str | None) -> None:
        """Raise ApiError if a request names another model. With an adapter loaded, its base is another model."""
        if name and name.rstrip("/") not in (ANY_MODEL, self.id, self.id.rpartition("/")[2]):
            message = f"The model {one_line(name, 200)} is not loaded. Ask for {self.id}, or for {ANY_MODEL}."
            raise ApiError(message, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    def require_still_loaded(self) -> None:
        state = self.client.state
        if state.problem:
            raise Failure(state.problem.cause, state.problem.fix)
        self.require_unchanged(state.loaded.setup if state.loaded else None)

    def require_unchanged(self, setup: Setup | None) -> None:
        if setup != self.loaded.setup:
            raise Failure("The engine was restarted, or loaded another model, during this request.", "Send it again.")

    def blank_request(self) -> Generate:
        """Return a request with the server's settings, less those that the API has no way to show or to turn off."""
        settings = self._get_settings().changed({"beams": 1, "json_schema": "off", "raw": False})
        return replace(request_with(settings), logprobs=None, keep_all_turns=True, background=True)

    async def token_bytes(self) -> list[bytes]:
        """Return every token's bytes, by its id. They are fetched when logprobs are first asked for."""
        if not self._token_bytes:
            self._token_bytes = await self.client.ask(ListTokenBytes(), list[bytes])
        return self._token_bytes
