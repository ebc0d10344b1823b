"""The HTTP side. It checks requests in a thread of its own, and hands them to whoever answers."""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from agent_rl.errors import UsageError, missing_extra
from agent_rl.serving import protocol
from agent_rl.serving.protocol import ApiError, ChatRequest, Completion, Reply

try:
    import fastapi
    import uvicorn
    from fastapi.responses import JSONResponse, Response, StreamingResponse
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect
except ImportError as error:
    raise missing_extra("Serving, also to a harness,", "serve") from error

_CLOSING_SECONDS = 2


class Call:
    """A request that waits for its answer. Any thread may `send`."""

    def __init__(self, request: ChatRequest, resent: bool):
        self.request = request
        self.resent = resent
        """Whether the client says that it never got the answer to this request."""
        self.abandoned = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[str | Reply | ApiError] = asyncio.Queue()

    def send(self, event: str | Reply | ApiError) -> None:
        """The content so far, any number of times, and then the reply or the refusal."""
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def receive(self) -> str | Reply | ApiError:
        return await self._events.get()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Listens at once. `routes[""]` takes the calls to `/v1`, and `routes[name]` those to `/name/v1`."""

    def __init__(self, model: str, host: str = "127.0.0.1", port: int = 0, key: str | None = None):
        self.routes: dict[str, Callable[[Call], None]] = {}
        self._model, self._key = model, key
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms.
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

        app = fastapi.FastAPI(openapi_url=None)
        for root in ("/v1", "/{name}/v1"):
            app.add_api_route(f"{root}/chat/completions", self._complete, methods=["POST"])
            app.add_api_route(f"{root}/models", self._models, methods=["GET"])
        app.add_exception_handler(ApiError, _refusal)
        app.add_exception_handler(HTTPException, _no_route)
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

    def _route(self, http: fastapi.Request) -> Callable[[Call], None]:
        if self._key:
            given = http.headers.get("authorization", "").partition(" ")[2].strip()
            if not secrets.compare_digest(given.encode(), self._key.encode()):
                raise ApiError(
                    "Send the server's key as `Authorization: Bearer KEY`.", 401, "invalid_api_key"
                )
        elif not is_loopback(http.url.hostname or ""):  # A web page can point its own name at loopback.
            raise ApiError("Without a key, this server answers only as localhost.", 403, "forbidden_host")
        route = self.routes.get(http.path_params.get("name", ""))
        if route is None:
            raise ApiError("Nothing is served here. An episode's address ends with it.", 404, "not_found")
        return route

    async def _models(self, http: fastapi.Request) -> dict[str, Any]:
        self._route(http)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "agent_rl"}
        return {"object": "list", "data": [model]}

    async def _complete(self, http: fastapi.Request) -> Response:
        route = self._route(http)
        request = protocol.read_request(await _body(http))
        call = Call(request, resent=http.headers.get("x-stainless-retry-count", "0") != "0")
        completion = Completion(request, self._model)
        route(call)
        watcher = asyncio.create_task(_note_hang_up(http, call))
        try:
            event = await call.receive()
        finally:
            watcher.cancel()
        if isinstance(event, ApiError):
            raise event
        if isinstance(event, Reply) and not request.stream:
            return JSONResponse(completion.whole(event))
        return StreamingResponse(_stream(call, event, completion), media_type="text/event-stream")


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


async def _stream(call: Call, event: str | Reply | ApiError, completion: Completion) -> AsyncIterator[str]:
    try:
        yield completion.first_event()
        while isinstance(event, str):
            yield completion.text_event(event)
            event = await call.receive()
        yield completion.last_events(event) if isinstance(event, Reply) else protocol.event(event.body())
    finally:
        call.abandoned = True


async def _refusal(http: fastapi.Request, error: Any) -> Response:
    return JSONResponse(error.body(), error.status)


async def _no_route(http: fastapi.Request, error: Any) -> Response:
    message = "This server answers only POST /v1/chat/completions and GET /v1/models."
    return await _refusal(http, ApiError(message, error.status_code, "unknown_url"))
