"""uvicorn's HTTP protocol, with the limits and deadlines that it lacks. No ASGI app can add them from inside."""

import asyncio
from dataclasses import dataclass, field
from typing import ClassVar, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llmgate import Gateway, GatewayError
from llmgate.cli.writes import Batching, Held
from llmgate.config.settings import MIB
from llmgate.protocol import OPENAI, jsontext

_MOST_HEADERS = 1000
_MOST_PIPELINED = 64
_USUAL_HEAD = 16 * 1024
_ALL_UNFINISHED_HEADS = 64 * MIB
_LINGER_SECONDS = 2


@dataclass
class _Shared:
    gateway: Gateway
    held: Held = field(default_factory=dict)
    unfinished_heads: int = 0


def protocol_for(gateway: Gateway) -> type[asyncio.Protocol]:
    """For one server."""
    return type("Connection", (_Connection,), {"shared": _Shared(gateway)})


class _Connection(HttpToolsProtocol):
    shared: ClassVar[_Shared]

    _head_bytes = 0
    """What has come since the last head or piece of body: part of a head, blank lines or trailers."""
    _received = 0
    _advanced = False
    _refusal: GatewayError | None = None
    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, Batching(transport, self.shared.held, self._closing)))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._count_head(-self._head_bytes)
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()
        self.transport.forget_protocol()  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        self._unset_keepalive_if_required()
        self._received, self._advanced = len(data), False
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            return self._refuse(
                self._refusal or GatewayError(400, "The request is not valid HTTP.", code="invalid_request")
            )
        if not self._advanced:
            self._count_head(self._received)
            crowded = self.shared.unfinished_heads > _ALL_UNFINISHED_HEADS and self._head_bytes > _USUAL_HEAD
            if (
                crowded
                or self._head_bytes > self.shared.gateway.limits.header_bytes
                or len(self.headers or ()) > _MOST_HEADERS
            ):
                return self._refuse(self._too_large())
        if self._reading is None and (self.cycle is None or self.cycle.response_complete):
            self._await_head()  # Also while the rest of a refused body is thrown away.

    def on_headers_complete(self) -> None:
        self._advanced = True
        limit = self.shared.gateway.limits.header_bytes
        if self._head_bytes or self._received > limit or len(self.headers) > _MOST_HEADERS:
            self._count_head(-self._head_bytes)
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > limit or len(self.headers) > _MOST_HEADERS:
                self._refusal = self._too_large()
        if (
            self._refusal is not None
            or len(self.pipeline) >= _MOST_PIPELINED
            or (self.parser.should_upgrade() and self.parser.get_method() == b"CONNECT")
        ):
            raise ValueError  # This stops the parser.
        if self._reading is not None:
            self._reading.cancel()
            self._reading = None
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._advanced = True
        if self._head_bytes:
            self._count_head(-self._head_bytes)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing is not None:
            self._writing.cancel()
            self._writing = None
        if self.transport.is_closing():
            self._closing()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is to be parsed next. The parser skips the body of a request that offers an upgrade."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            fields = [b"%b: %b" % pair for pair in self.headers if pair[0] not in (b"upgrade", b"connection")]
            fields += [b"connection: close"] * (not self.parser.should_keep_alive())
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([line, *fields, b"", data[upgrade.args[0] :]])
        return b""

    def _count_head(self, change: int) -> None:
        self._head_bytes += change
        self.shared.unfinished_heads += change

    def _too_large(self) -> GatewayError:
        limit = self.shared.gateway.limits.header_bytes
        message = f"The headers are larger than {limit} bytes (limits.header_bytes), or more than {_MOST_HEADERS}."
        return GatewayError(431, message, code="limit_exceeded")

    def _refuse(self, error: GatewayError) -> None:
        self._refusal, self.headers = error, []
        self._count_head(-self._head_bytes)
        if self.pipeline or (
            self.cycle is not None and self.cycle.response_started and not self.cycle.response_complete
        ):
            return self.transport.abort()
        if self.cycle is not None:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        body = jsontext.encode(OPENAI.error_body(error))
        head = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % (error.status, len(body)) + body)
        # Closed while the client still writes, the socket would be reset before the client had read why.
        if self._reading is not None:
            self._reading.cancel()
        self._reading = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def _await_head(self) -> None:
        self._reading = self.loop.call_later(self.shared.gateway.settings.timeouts.headers, self.transport.close)

    def _await_reader(self) -> None:
        if self._writing is None:
            self._writing = self.loop.call_later(self.shared.gateway.settings.timeouts.client, self.transport.abort)

    def _closing(self) -> None:
        """A transport waits for ever to send what it holds before it closes."""
        if self.transport.get_write_buffer_size():
            self._await_reader()
