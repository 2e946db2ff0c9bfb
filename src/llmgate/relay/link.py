"""Everything that is fixed about talking to one backend: its transport, credentials and timeouts."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote_plus

from msgspec.structs import replace

from llmgate.backend import Backend
from llmgate.errors import BackendError, ConfigError, Failure
from llmgate.protocol.compression import ENCODINGS, Inflater
from llmgate.relay.direct import DirectTransport
from llmgate.relay.sockets import tls_context
from llmgate.settings import Timeouts
from llmgate.transport import Transport, UpstreamRequest, UpstreamResponse

_QUERY_SAFE = "%&=+/?:@!$'()*,;[]"


class Link:
    def __init__(self, backend: Backend, defaults: Timeouts) -> None:
        self.backend = backend
        self.transport = _transport(backend)
        self.proxied = backend.options["proxy"] is not None
        self._locate = functools.lru_cache(64)(lambda path: backend.address.locate(path).encode())
        self.exchanges = 0
        self.retired = False
        self.use_timeouts(defaults)

    def use_timeouts(self, defaults: Timeouts) -> None:
        own = {name: self.backend.options[f"{name}_timeout"] for name in ("connect", "first_byte", "silence")}
        self.timeouts = replace(defaults, **{name: value for name, value in own.items() if value is not None})

    def request(
        self, method: str, path: str, query: bytes, headers: dict[bytes, bytes], body: bytes
    ) -> UpstreamRequest:
        """`path` is already percent-encoded."""
        backend = self.backend
        target = self._locate(path)
        if query or backend.query:
            target += b"?" + _joined(quote(query, _QUERY_SAFE), backend.query.decode()).encode()
        headers[b"accept-encoding"] = b"identity"
        headers |= backend.headers
        return UpstreamRequest(method, target, headers, body, self.timeouts)

    def redact(self, text: bytes) -> bytes:
        """A backend's error may quote what we sent it."""
        for secret in self.backend.secrets:
            text = text.replace(secret.encode(), b"[hidden]")
        return text

    def leave(self) -> bool:
        """Ends one exchange. Returns whether it was the last on a retired link, whose transport is then to close."""
        self.exchanges -= 1
        return self.retired and not self.exchanges


def decoded(response: UpstreamResponse) -> UpstreamResponse:
    """We ask for no compression, but some servers compress anyway."""
    return _Inflated(response) if response.headers.get(b"content-encoding", b"").lower() in ENCODINGS else response


async def read_whole(response: UpstreamResponse, timeouts: Timeouts, limit: int) -> bytes:
    chunks, size, timeout = [], 0, timeouts.first_byte
    while chunk := await response.read(timeout):
        chunks.append(chunk)
        size += len(chunk)
        timeout = timeouts.silence
        if size > limit:
            raise too_large("its answer", limit, "reply_bytes")
    return b"".join(chunks)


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


def _transport(backend: Backend) -> Transport:
    options = backend.options
    choice = options["transport"]
    if options["app"] is not None:
        if not callable(options["app"]):
            raise ConfigError("app must be an ASGI app, which only Python can give.")
        from llmgate.relay.in_process import AsgiTransport

        return AsgiTransport(options["app"])
    if hasattr(choice, "send"):
        transport: Transport = choice
        return transport
    own = choice if hasattr(choice, "handle_async_request") else None
    if own is None and choice not in ("direct", "httpx"):
        raise ConfigError('transport must be "direct" or "httpx".')
    tls = tls_context(options["ca_file"]) if backend.address.scheme == "https" else None
    if choice == "direct" and options["proxy"] is None:
        return DirectTransport(backend.address, tls, options["socket"])
    # Imported late: most gateways never need httpx, and it costs start-up time and memory.
    from llmgate.relay.over_httpx import HttpxTransport

    return HttpxTransport(backend.address, tls, options["socket"], options["proxy"], own)
