"""The HTTP side. It checks requests in a thread of its own, and hands them to whoever answers."""

import asyncio
import collections
import contextlib
import functools
import ipaddress
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from agent_rl.episode import Action
from agent_rl.errors import UsageError, missing_extra
from agent_rl.serving import completions, messages, protocol, responses
from agent_rl.serving.items import Stored
from agent_rl.serving.protocol import ApiError, ChatRequest, Exchange, Reply

try:
    import fastapi
    import uvicorn
    from fastapi.responses import JSONResponse, Response, StreamingResponse
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect
except ImportError as error:
    raise missing_extra("Serving, also to a harness,", "serve") from error

_CLOSING_SECONDS = 2
_ROOTS = ("/v1", "/v1/v1", "/{name}/v1", "/{name}/v1/v1")
"""Anthropic's client adds /v1 to an address that, for OpenAI's, must already end in it."""
_APIS: dict[str, Callable[[bytes, str, Stored], Exchange]] = {
    "chat/completions": lambda body, model, _: completions.Completion(body, model),
    "responses": responses.Response,
    "messages": lambda body, model, _: messages.Messages(body, model),
    "messages/count_tokens": lambda body, model, _: messages.Messages(body, model, count_only=True),
}


class Call:
    """A request that waits for its answer. Any thread may `send`."""

    def __init__(self, request: ChatRequest, resent: bool):
        self.request = request
        self.resent = resent
        """Whether the client says that it never got the answer to this request."""
        self.abandoned = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Action | Reply | ApiError] = asyncio.Queue()
        self._replies: list[Reply] = []

    def send(self, event: Action | Reply | ApiError) -> None:
        """The reply so far, any number of times, and then a `Reply` for each sample or the refusal."""
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def receive(self) -> Action | list[Reply] | ApiError:
        while isinstance(event := await self._events.get(), Reply):
            self._replies.append(event)
            if len(self._replies) == self.request.samples:
                return sorted(self._replies, key=lambda reply: reply.index)
        return event


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Listens at once. `routes[""]` takes the calls to `/v1`, and `routes[name]` those to `/name/v1`."""

    def __init__(self, model: str, host: str = "127.0.0.1", port: int = 0, key: str | None = None):
        self.routes: dict[str, Callable[[Call], None]] = {}
        self.listeners: dict[str, Callable[[ApiError], None]] = {}
        """Each is told of the refusal of any request that did not get as far as its route."""
        self._stored: dict[str, Stored] = collections.defaultdict(Stored)
        self._model, self._key = model, key
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms.
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

        app = fastapi.FastAPI(openapi_url=None)
        for root in _ROOTS:
            for path in _APIS:
                app.router.add_route(f"{root}/{path}", functools.partial(self._answer, path), ["POST"])
            app.add_api_route(f"{root}/models", self._models, methods=["GET"])
        app.add_exception_handler(ApiError, self._refusal)
        app.add_exception_handler(HTTPException, self._no_route)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=3600,  # A client that reuses a connection just as it closes would fail.
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join(2 * _CLOSING_SECONDS)

    def forget(self, name: str) -> None:
        """Ends a route."""
        for kept in (self.routes, self.listeners, self._stored):
            kept.pop(name, None)

    def _route(self, http: fastapi.Request) -> Callable[[Call], None]:
        if self._key:
            given = [
                http.headers.get("authorization", "").partition(" ")[2],
                http.headers.get("x-api-key", ""),
            ]
            if not any(secrets.compare_digest(key.strip().encode(), self._key.encode()) for key in given):
                message = "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                raise ApiError(message, 401, "invalid_api_key")
        elif not is_loopback(http.url.hostname or ""):  # A web page can point its own name at loopback.
            raise ApiError("Without a key, this server answers only as localhost.", 403, "forbidden_host")
        route = self.routes.get(http.path_params.get("name", ""))
        if route is None:
            raise ApiError("Nothing is served here. An episode's address ends with it.", 404, "not_found")
        return route

    async def _models(self, http: fastapi.Request) -> dict[str, Any]:
        self._route(http)
        name = self._model  # The answer has the fields of both vendors.
        model = {"id": name, "object": "model", "created": 0, "owned_by": "agent_rl"}
        model |= {
            "type": "model",
            "display_name": name,
            "lifecycle": "active",
            "created_at": "1970-01-01T00:00:00Z",
        }
        return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}

    async def _answer(self, path: str, http: fastapi.Request) -> Response:
        route = self._route(http)
        stored = self._stored[http.path_params.get("name", "")]
        exchange = _APIS[path](await _body(http), self._model, stored)
        call = Call(exchange.request, resent=http.headers.get("x-stainless-retry-count", "0") != "0")
        route(call)
        watcher = asyncio.create_task(_note_hang_up(http, call))
        try:
            event = await call.receive()
        finally:
            watcher.cancel()
        if isinstance(event, ApiError):
            call.abandoned = True  # Its other samples need not go on.
            return _error(http, event)
        if isinstance(event, list) and not call.request.stream:
            return JSONResponse(exchange.whole(event))
        return StreamingResponse(_stream(call, event, exchange), media_type="text/event-stream")

    async def _refusal(self, http: fastapi.Request, error: Any) -> Response:
        if listener := self.listeners.get(http.url.path.split("/")[1]):
            listener(error)
        return _error(http, error)

    async def _no_route(self, http: fastapi.Request, error: Any) -> Response:
        message = f"Under /v1 this server answers only GET models, and POST {', '.join(_APIS)}."
        return await self._refusal(http, ApiError(message, error.status_code, "unknown_url"))


async def _body(http: fastapi.Request) -> bytes:
    body = bytearray()
    with contextlib.suppress(ClientDisconnect):
        async for part in http.stream():
            body += part
            if len(body) > protocol.MAX_REQUEST_BYTES:
                limit = f"{protocol.MAX_REQUEST_BYTES >> 20} MiB"
                raise ApiError(f"The request is larger than {limit}. Shorten it.", 413, "request_too_large")
    return bytes(body)


async def _note_hang_up(http: fastapi.Request, call: Call) -> None:
    await http.receive()  # The body has been read, so only a disconnect can follow.
    call.abandoned = True


async def _stream(
    call: Call, event: Action | list[Reply] | ApiError, exchange: Exchange
) -> AsyncIterator[str]:
    try:
        yield exchange.first_events()
        while isinstance(event, Action):
            yield exchange.new_events(event)
            event = await call.receive()
        yield exchange.last_events(event) if isinstance(event, list) else exchange.error_event(event)
    finally:
        call.abandoned = True


def _error(http: fastapi.Request, error: ApiError) -> Response:
    anthropic = "anthropic-version" in http.headers or "/v1/messages" in http.url.path
    return JSONResponse(messages.error_body(error) if anthropic else error.body(), error.status)
