"""Makes requests to one backend, with its transport, credentials and timeouts."""

import functools
import io
import re
import zlib
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote_plus

from msgspec import Struct
from msgspec.structs import replace

from llmgate.config.settings import MIB, Timeouts
from llmgate.errors import BackendError, ConfigError, Failure
from llmgate.headers import Headers
from llmgate.protocol import jsontext
from llmgate.protocol.compression import ENCODINGS, Inflater
from llmgate.reply import Reply
from llmgate.upstream.address import Address
from llmgate.upstream.transports.base import Transport, UpstreamRequest, UpstreamResponse
from llmgate.upstream.transports.direct import DirectTransport
from llmgate.upstream.transports.sockets import tls_context

_SMALL_REPLY = 64 * 1024
_UUID = rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ACCOUNT_ID = re.compile(
    rb"\b(?:org|proj)[-_][A-Za-z0-9]{6,}(?![-\w/])|\buser_[A-Za-z0-9]{20,}|\barn:aws[^\s\"\\]+"
    rb"|\b(projects/|project_number:)[\w-]+|\b((?:organization|workspace|team|account)(?: id)?[ :(`']{1,3})%b" % _UUID
)
_QUERY_SAFE = "%&=+/?:@!$'()*,;[]"


class Target(Struct, frozen=True, kw_only=True):
    """A backend's options that say how to reach it."""

    address: Address
    headers: dict[bytes, bytes]
    key: bytes
    """Its `api_key`. Its kind says which header carries that."""
    default_headers: dict[bytes, bytes] = {}
    """Those that a client's own replace."""
    query: str
    secrets: list[str]
    timeouts: dict[str, float]
    """Those of its own."""
    ca_file: Path | None
    socket: Path | None
    proxy: str | None
    transport: Any
    app: Any

    def __repr__(self) -> str:
        return f"<Target {self.address}>"  # The rest may hold keys.


class UpstreamClient:
    """`acquire` and `release` surround each use, so that a retired client closes after its last one."""

    def __init__(self, target: Target, defaults: Timeouts, disconnected: Callable[[], None]) -> None:
        """`disconnected` is called when no connection to the server is left, so that it could restart unseen."""
        self.target = target
        self.transport = _transport(target, disconnected)
        self.users = 0
        self.retired = False
        self._locate = functools.lru_cache(64)(lambda path: target.address.locate(path).encode())
        self.use_timeouts(defaults)

    def use_timeouts(self, defaults: Timeouts) -> None:
        self.timeouts = replace(defaults, **self.target.timeouts)

    def acquire(self) -> None:
        self.users += 1

    async def release(self) -> None:
        self.users -= 1
        if self.retired and not self.users:
            await self.transport.aclose()

    def request(
        self, method: str, path: str, query: bytes, headers: dict[bytes, bytes], body: bytes
    ) -> UpstreamRequest:
        """`path` is already percent-encoded."""
        location = self._locate(path)
        if query or self.target.query:
            location += b"?" + _joined(quote(query, _QUERY_SAFE), self.target.query).encode()
        headers[b"accept-encoding"] = b"identity"
        headers |= self.target.headers
        if self.target.default_headers:
            headers = self.target.default_headers | headers
        return UpstreamRequest(method, location, headers, body, self.timeouts)

    async def fetch(self, path: str, json: Any, timeout: float, key_header: str | None = None) -> Reply:
        """With `key_header`, the key goes there in place of a bearer token."""
        path, _, query = path.partition("?")
        body, headers = (b"", {}) if json is None else (jsontext.encode(json), {b"content-type": b"application/json"})
        request = self.request("POST" if body else "GET", path, query.encode(), headers, body)
        if key_header and self.target.key:
            request.headers.pop(b"authorization", None)
            request.headers[key_header.encode()] = self.target.key
        request.timeouts = Timeouts(connect=self.timeouts.connect, first_byte=timeout, silence=timeout)
        self.acquire()
        try:
            response = decoded(await self.transport.send(request))
            try:
                body = await read_whole(response, request.timeouts, 32 * MIB)
                return Reply(response.status, Headers(response.headers), body)
            finally:
                await response.aclose()
        finally:
            await self.release()

    def redact(self, text: bytes) -> bytes:
        """A backend's error may quote what we sent it, or name the operator's account."""
        for secret in self.target.secrets:
            text = text.replace(secret.encode(), b"[hidden]")
        return _ACCOUNT_ID.sub(rb"\1\2[hidden]", text)


def decoded(response: UpstreamResponse) -> UpstreamResponse:
    """We ask for no compression, but some servers compress anyway."""
    return _Inflated(response) if response.headers.get(b"content-encoding", b"").lower() in ENCODINGS else response


async def read_whole(
    response: UpstreamResponse, timeouts: Timeouts, limit: int, hold: Callable[[int], Awaitable[None]] | None = None
) -> bytes:
    timeout, held, declared = timeouts.first_byte, _SMALL_REPLY, response.headers.get(b"content-length", b"")
    with io.BytesIO() as whole:  # Joining a list would take twice the memory. A traceback may keep this frame.
        while chunk := await response.read(timeout):
            size, timeout = whole.tell() + len(chunk), timeouts.silence
            if size > limit:
                raise too_large("its answer", limit, "reply_bytes")
            if hold is not None and size > held:
                # All of it at once, or replies that each had a part could wait for each other.
                wanted = max(size, min(int(declared[:18]), limit) if declared.isdigit() else 0)
                await hold(wanted - held)
                held = wanted
            whole.write(chunk)
        return whole.getvalue()


def too_large(what: str, limit: int, name: str) -> BackendError:
    message = f"{what} is larger than {limit} bytes (limits.{name})"
    return BackendError(Failure.REJECTED, message, status=502, code="limit_exceeded")


class _Inflated:
    def __init__(self, response: UpstreamResponse) -> None:
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._inflater = Inflater()
        self._pieces: Iterator[bytes] = iter(())

    async def read(self, timeout: float) -> bytes:
        try:
            while not (piece := next(self._pieces, b"")):
                if not (chunk := await self._response.read(timeout)):
                    break
                self._pieces = self._inflater.feed(chunk)
        except zlib.error:
            raise BackendError(Failure.SERVER, "its compressed answer is corrupt") from None
        return piece

    async def aclose(self, finished: bool = False) -> None:
        await self._response.aclose(finished)


def _joined(clients: str, ours: str) -> str:
    """A client cannot override what the operator set."""
    taken = {name for name, _ in parse_qsl(ours, keep_blank_values=True)}
    kept = [pair for pair in clients.split("&") if unquote_plus(pair.partition("=")[0]) not in taken]
    return "&".join(filter(None, [*kept, ours]))


def _transport(target: Target, disconnected: Callable[[], None]) -> Transport:
    choice = target.transport
    if target.app is not None:
        if not callable(target.app):
            raise ConfigError("app must be an ASGI app, which only Python can give.")
        from llmgate.upstream.transports.asgi import AsgiTransport

        return AsgiTransport(target.app)
    if hasattr(choice, "send"):
        transport: Transport = choice
        return transport
    own = choice if hasattr(choice, "handle_async_request") else None
    if own is None and choice not in ("direct", "httpx"):
        raise ConfigError('transport must be "direct" or "httpx".')
    tls = tls_context(target.ca_file) if target.address.scheme == "https" else None
    if choice == "direct" and target.proxy is None:
        return DirectTransport(target.address, tls, target.socket, disconnected)
    # Imported late: most gateways never need httpx, and it costs start-up time and memory.
    from llmgate.upstream.transports.httpx import HttpxTransport

    return HttpxTransport(target.address, tls, target.socket, target.proxy, own)
