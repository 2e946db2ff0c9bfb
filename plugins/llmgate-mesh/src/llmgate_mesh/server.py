"""What the tracker and a node share as HTTP servers."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from llmgate import ConfigError, GatewayError, invalid
from llmgate.protocol import OPENAI
from llmgate_mesh.client import decode_json
from llmgate_mesh.topology import host_port

T = TypeVar("T")

_DRAIN_SECONDS = 30
_HEAD_SECONDS = 30
_BODY_SECONDS = 300


class _Protocol(H11Protocol):
    """Limits a request's head, which needs no key, in size and time. Uvicorn's default protocol does neither."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def on_response_complete(self) -> None:
        self._await_head()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def _await_head(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(_HEAD_SECONDS, self._close_unless_serving)

    def _close_unless_serving(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


def application(
    routes: Sequence[Route], lifespan: Callable[[Starlette], AbstractAsyncContextManager[None]] | None = None
) -> Starlette:
    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, GatewayError):
            return json_response(OPENAI.error_body(error), error.status)
        return Response(status_code=499)

    handlers = {GatewayError: refuse, ClientDisconnect: refuse}
    return Starlette(routes=[*routes, Route("/health", health)], exception_handlers=handlers, lifespan=lifespan)


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def has_bearer_token(request: Request, secret: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), secret.encode())


def require_key(request: Request, key: str) -> None:
    if not has_bearer_token(request, key):
        raise GatewayError(401, "This needs the key of its own mesh.", code="invalid_api_key")


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    with anyio.move_on_after(_BODY_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise GatewayError(413, f"The body is larger than {limit} bytes.", code="limit_exceeded")
        return bytes(body)
    raise GatewayError(408, f"The body did not arrive within {_BODY_SECONDS} s.", code="body_timeout")


async def read_as(request: Request, shape: type[T], limit: int) -> T:
    body = await read_body(request, limit)
    try:
        return decode_json(body, shape)
    except ValueError as error:
        raise invalid(f"The body is invalid: {error}.") from None


def bind(host: str, port: int) -> tuple[socket.socket, str]:
    """A socket and its URL. It refuses connections until `run`, so a node that is loading does not look hung."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener, f"http://{host_port(host, listener.getsockname()[1])}"


def run(app: Starlette, listener: socket.socket, banner: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("llmgate").setLevel(logging.INFO)
    try:
        listener.listen()
    except OSError as error:  # Two that are still loading can both bind one port.
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None
    print(banner, flush=True)
    config = uvicorn.Config(
        app, http=_Protocol, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_DRAIN_SECONDS
    )
    uvicorn.Server(config).run([listener])


def _cannot_listen(host: str, port: int, error: Exception) -> ConfigError:
    return ConfigError(f"cannot listen on {host}:{port}: {error}. Choose another --host or --port.")
