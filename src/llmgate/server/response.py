"""Writes a reply to an HTTP client, with the beats that keep its connection alive."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from llmgate.errors import BackendError, GatewayError
from llmgate.headers import Headers, header_value
from llmgate.protocol import jsontext
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.events import NDJSON, SSE, Event
from llmgate.reply import Reply
from llmgate.request import Requester
from llmgate.server.disconnect import DisconnectWatch, DisconnectWatches
from llmgate.server.request import read_body

_UNBUFFERED = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
_backend_header = functools.lru_cache(1024)(header_value)
_EVENT_TYPES = (SSE.encode(), NDJSON.encode())


class HttpRequester(DisconnectWatch, Requester):
    _streaming = False
    _media = b""
    """The content type that went out with the status."""
    _timer: asyncio.TimerHandle | None = None
    _beat: Callable[[], bytes] | None = None
    _beating: asyncio.Task[None] | None = None
    _interval = math.inf
    _immediate = False
    _writing = False
    _last = b""

    def __init__(
        self,
        watches: DisconnectWatches,
        receive: Receive,
        send: Send,
        headers: Headers,
        dialect: Dialect,
        call_id: str,
        write_timeout: float,
    ) -> None:
        super().__init__(watches, receive)
        self._send, self._headers, self._dialect = send, headers, dialect
        self._call_id, self._write_timeout, self._wrote_at = call_id, write_timeout, monotonic()

    # What plugins may ask.

    @property
    def started(self) -> bool:
        return bool(self._media)

    def keep_alive(self, interval: float, beat: Callable[[], bytes], *, immediate: bool = False) -> None:
        self._interval, self._beat, self._immediate = interval, beat, immediate
        if self._listener is not None:
            self._set_timer()

    def queued(self) -> None:
        self.listen()
        self.accepted()

    def accepted(self) -> None:
        if self._immediate and not self._media and self._task is not None:
            self._start_beat()

    # What the pipeline asks. `finish` is below.

    def read_body(self, limit: int) -> Coroutine[Any, Any, bytes]:
        return read_body(self._receive, self._headers.raw, limit)

    def cancel_on_hang_up(self, streaming: bool) -> AbstractContextManager[None]:
        self._streaming = streaming
        return self

    def caused(self, error: Exception) -> bool:
        return isinstance(error, ClientDisconnect)

    # Keeping the connection alive.

    def listen(self) -> None:
        if self._task is not None and self._listener is None:
            super().listen()
            self._set_timer()

    def stop_watching(self) -> bool:
        self._beat = None
        if self._timer is not None:
            self._timer.cancel()
        if self._beating is not None and isinstance(self._cause, ClientDisconnect):
            self._beating.cancel()
        return super().stop_watching()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        busy = self._writing or self._beating is not None
        until_beat = self._interval if busy else self._wrote_at + self._interval - monotonic()
        self._timer = asyncio.get_running_loop().call_later(max(min(until_beat, self._write_timeout), 0), self._tick)

    def _tick(self) -> None:
        quiet = monotonic() - self._wrote_at
        if self._writing or self._beating is not None:
            if quiet >= self._write_timeout:  # A client that reads nothing must not hold a slot for ever.
                self.cancel()
        elif quiet >= self._interval - 0.001:
            self._start_beat()
        self._set_timer()

    def _start_beat(self) -> None:
        if self._beat is not None and self._beating is None:
            first = not self._media
            if first:
                self._media = self._dialect.stream_type.encode() if self._streaming else b"application/json"
            self._wrote_at = monotonic()
            self._last = self._beat()
            self._beating = asyncio.create_task(self._send_beat(first, self._last))

    async def _send_beat(self, first: bool, beat: bytes) -> None:
        try:
            if first:
                await self._put(self._start(200, {b"content-type": self._media} | _UNBUFFERED))
            await self._put({"type": "http.response.body", "body": beat, "more_body": True})
        except ClientDisconnect:
            self.cancel()
        finally:
            self._beating = None

    # Writing.

    async def write_stream(self, reply: Reply) -> None:
        """Writes a stream's events. `finish` ends it."""
        assert reply.stream is not None
        if not self._media:
            self._media = reply.headers.raw.get(b"content-type", b"application/octet-stream")
            if not (self._streaming and self._media.startswith(_EVENT_TYPES)):
                self._beat, self._interval = None, math.inf
            self._writing = True
            await self._put(self._start(reply.status, _headers(reply, _UNBUFFERED)))
            self._writing = False
        async for events in reply.stream:
            self._writing, self._wrote_at = True, monotonic()
            if self._beating is not None:
                await asyncio.wait([self._beating])
            self._last = events[0].raw if len(events) == 1 else b"".join([event.raw for event in events])
            try:  # As `_put` does, with one frame less for each chunk.
                await self._send({"type": "http.response.body", "body": self._last, "more_body": True})
            except OSError:
                raise ClientDisconnect from None
            self._writing = False

    async def finish(self, reply: Reply) -> bool:
        body = reply.body
        if not self._media:
            self._media = b"application/octet-stream"  # Once a whole reply has begun, no error can be added to it.
            await self._put(self._start(reply.status, _headers(reply, {b"content-length": b"%d" % len(body)})))
        elif reply.stream is None and (self._streaming or reply.status >= 400):
            body = self._as_events(reply)
        if self._beating is not None:
            await asyncio.wait([self._beating])
        await self._put({"type": "http.response.body", "body": body})
        return True

    async def fail(self, error: GatewayError) -> None:
        """Tells the client: by the status if that has not gone out, and in the body's own form if it has."""
        with contextlib.suppress(ClientDisconnect):
            if not self._media:
                await self.finish(error_reply(error, self._dialect))
                return
            if self._media.startswith(_EVENT_TYPES):
                body = b"".join(event.raw for event in self._dialect.error_events(error, self._last))
            elif self._media == b"application/json":
                # Under a 200, SDKs would take an error object for an answer. What is not JSON makes them raise.
                body = b"llmgate error %d: %b\n" % (error.status, jsontext.encode(self._dialect.error_body(error)))
            else:
                return  # Audio has no way to say it, so the server cuts the connection short.
            if self._beating is not None:
                await asyncio.wait([self._beating])
            await self._put({"type": "http.response.body", "body": body})

    async def _put(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:  # How some servers say that the client is gone.
            raise ClientDisconnect from None

    def _as_events(self, reply: Reply) -> bytes:
        """For a plain reply that comes after beats have promised something else."""
        answer = Event(b"", reply.body).json() or {}
        if reply.status >= 400:
            said = answer.get("error")
            message = said.get("message") if isinstance(said, dict) else said
            raise GatewayError(reply.status, str(message or f"The call failed with status {reply.status}."))
        if events := self._dialect.as_events(answer):
            return b"".join(event.raw for event in events)
        raise GatewayError(502, "The backend answered a streaming call with a plain reply.", code="backend_server")

    def _start(self, status: int, headers: dict[bytes, bytes]) -> Message:
        headers[b"x-request-id"] = self._call_id.encode()
        return {"type": "http.response.start", "status": status, "headers": list(headers.items())}


def _headers(reply: Reply, ours: dict[bytes, bytes]) -> dict[bytes, bytes]:
    headers = reply.headers.raw | ours
    if reply.backend is not None:
        headers[b"x-llmgate-backend"] = _backend_header(reply.backend.name)
    return headers


def error_reply(error: GatewayError, dialect: Dialect) -> Reply:
    headers = {"content-type": "application/json"} | error.headers
    if error.retry_after is not None or error.status in (429, 503):
        headers["retry-after"] = str(max(math.ceil(error.retry_after or 1), 1))
    if isinstance(error, BackendError):
        body = error.body or jsontext.encode(dialect.error_body(error))
        return Reply(error.status, Headers.of(headers), body, backend=error.backend)
    return Reply(error.status, Headers.of(headers), jsontext.encode(dialect.error_body(error)))
