"""The endpoint's routes, with the key and the limits that guard them."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tpuchat.config.settings import Settings
from tpuchat.errors import Failure
from tpuchat.serve import errors, fields
from tpuchat.serve.chat_completion import ChatCompletion
from tpuchat.serve.completion import Completion, Json
from tpuchat.serve.errors import ApiError
from tpuchat.serve.exchange import Exchange, json_response
from tpuchat.serve.key import ApiKey
from tpuchat.serve.served_model import ServedModel
from tpuchat.serve.text_completion import TextCompletion
from tpuchat.serve.traffic import RequestRecord, Traffic
from tpuchat.session.session import Session
from tpuchat.text import one_line

MAX_BODY_BYTES = 16 * 1024**2
MAX_OPEN_REQUESTS = 64  # The one that is running, and those that wait.
_COMPLETIONS: dict[str, type[Completion]] = {"/v1/chat/completions": ChatCompletion, "/v1/completions": TextCompletion}
_MODELS, _HEALTH = "/v1/models", "/health"
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


class Routes:
    """An ASGI app. It gives the engine one request at a time, so a message in the app waits for at most one reply."""

    def __init__(self, session: Session, get_settings: Callable[[], Settings], key: ApiKey, traffic: Traffic) -> None:
        self._session, self._get_settings, self._key, self._traffic = session, get_settings, key, traffic
        self._engine_lock = asyncio.Lock()
        self._model: ServedModel | None = None
        self._stopping = asyncio.Event()
        self._started_at = int(time.time())

    def stop(self) -> None:
        """Cancel every request. Those that have not begun their response get a 503."""
        self._stopping.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"].rstrip("/") or "/"
        if path == _HEALTH:
            await self._health()(scope, receive, send)
            return
        record = self._traffic.begin(one_line(path, 80))
        kind = _COMPLETIONS.get(path)
        try:
            self._admit(request, path)
            if kind:
                body = await _read_body(request)
                await self._until_interrupted(receive, self._complete(kind, body, record, request, send))
            else:
                await self._until_interrupted(receive, self._list_models(path, record, request, send))
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = errors.from_exception(error, kind.PROMPT_FIELD if kind else None)
            record.set_error(refusal)
            if not record.is_streaming:  # A stream that ends here has no last chunk, which its client reports.
                response = json_response(refusal.body, refusal.status, _HEADERS_BY_STATUS.get(refusal.status))
                await response(scope, receive, send)
        finally:
            self._traffic.end(record)

    def _health(self) -> Response:
        """This needs no key, so it tells nothing but the state."""
        engine = self._session.engine
        if engine.problem or engine.trouble:
            return json_response({"status": "error"}, HTTPStatus.SERVICE_UNAVAILABLE)
        if not engine.loaded:
            return json_response({"status": "loading"}, HTTPStatus.SERVICE_UNAVAILABLE)
        return json_response({"status": "ok"})

    def _admit(self, request: Request, path: str) -> None:
        """Raise ApiError for a request that can be refused before its body is read."""
        if not self._key.matches(request.headers.get("Authorization", "")):
            message = "The API key is missing or wrong. The server showed where it is when it started."
            raise ApiError(message, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        is_about_models = path == _MODELS or path.startswith(f"{_MODELS}/")
        if not (is_about_models or path in _COMPLETIONS):
            message = f"There is no route {one_line(path, 80)}. There are {', '.join(_COMPLETIONS)} and {_MODELS}."
            raise ApiError(message, status=HTTPStatus.NOT_FOUND, code="unknown_url")
        if request.method != (method := "POST" if path in _COMPLETIONS else "GET"):
            raise ApiError(f"This route takes {method}.", status=HTTPStatus.METHOD_NOT_ALLOWED)
        if len(self._traffic.open) > MAX_OPEN_REQUESTS:  # This request is already among them.
            message = f"The queue is full, with {MAX_OPEN_REQUESTS} requests. Send fewer at once, or try again."
            raise ApiError(message, status=HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")

    async def _until_interrupted(self, receive: Receive, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, and cancel it if the client disconnects or the endpoint stops."""
        working = asyncio.create_task(work)
        tasks = [working, asyncio.create_task(_disconnected(receive)), asyncio.create_task(self._stopping.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
            elif self._stopping.is_set():
                raise Failure("The endpoint has been stopped.")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _served_model(self) -> ServedModel:
        loaded = await self._session.client.wait_until_loaded()
        if self._model is None or self._model.loaded is not loaded:
            self._model = ServedModel(self._session.client, loaded, self._get_settings)
        return self._model

    async def _complete(
        self, kind: type[Completion], body: bytes, record: RequestRecord, request: Request, send: Send
    ) -> None:
        completion = kind(fields.parse(body, kind.FIELDS), await self._served_model())
        record.preview = one_line(completion.preview, 200)
        await Exchange(completion, self._engine_lock, record).respond(request.scope, request.receive, send)

    async def _list_models(self, path: str, record: RequestRecord, request: Request, send: Send) -> None:
        model = await self._served_model()
        model.require_named(name := path.removeprefix(_MODELS).removeprefix("/"))
        card: Json = {"id": model.id, "object": "model", "created": self._started_at, "owned_by": "tpuchat"}
        card["max_model_len"] = model.loaded.setup.context
        record.state = "done"
        await json_response(card if name else {"object": "list", "data": [card]})(request.scope, request.receive, send)


async def _read_body(request: Request) -> bytes:
    _require_within_limit(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    async for part in request.stream():  # A chunked body declares no length.
        body += part
        _require_within_limit(len(body))
    return bytes(body)


def _require_within_limit(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request is over the limit of {MAX_BODY_BYTES // 1024**2} MiB. Send fewer or shorter prompts."
        raise ApiError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code="request_too_large")


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
