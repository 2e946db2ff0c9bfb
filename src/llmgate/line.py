"""The client's connection: what is written to it, the beats that keep it alive, and the ear for a hang-up."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable
from time import monotonic

from msgspec import Struct, field
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from llmgate.call import Client
from llmgate.errors import BackendError, GatewayError
from llmgate.headers import Headers, header_value
from llmgate.protocol import jsontext
from llmgate.protocol.completions import completion_events
from llmgate.protocol.dialects import OPENAI, Dialect
from llmgate.protocol.events import NDJSON, SSE, Event
from llmgate.reply import Reply

# A task for every call would cost a third of a short call's CPU, so only older calls get a listener.
YOUNG_SECONDS = 0.05
_UNBUFFERED = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
_backend_header = functools.lru_cache(1024)(header_value)
_EVENT_TYPES = (SSE.encode(), NDJSON.encode())


class Switchboard:
    """Every open line of one gateway."""

    def __init__(self) -> None:
        self.young: dict[Line, None] = {}
        self.watched: set[Line] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, line: Line) -> None:
        self.young[line] = None
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(YOUNG_SECONDS, self._sweep)

    def interrupt_all(self, error: GatewayError) -> None:
        for line in (*self.young, *self.watched):
            line.interrupt(error)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _sweep(self) -> None:
        born_before = monotonic() - YOUNG_SECONDS
        for line in [line for line in self.young if line.began < born_before]:
            line.listen()
        self._timer = asyncio.get_running_loop().call_later(YOUNG_SECONDS, self._sweep) if self.young else None


class Line(Client, Struct, eq=False):
    _board: Switchboard
    _receive: Receive
    _send: Send
    _dialect: Dialect
    _request_id: bytes
    _patience: float

    began: float = field(default_factory=monotonic)
    interruption: GatewayError | None = None
    """Why the call was interrupted, where the client is still there to be told."""

    _streaming: bool = False
    _media: bytes = b""
    """The content type that went out with the status."""
    _task: asyncio.Task[object] | None = None
    _interrupted: bool = False
    _listener: asyncio.Task[None] | None = None
    _timer: asyncio.TimerHandle | None = None
    _beat: Callable[[], bytes] | None = None
    _beating: asyncio.Task[None] | None = None
    _interval: float = math.inf
    _immediate: bool = False
    _writing: bool = False
    _wrote_at: float = field(default_factory=monotonic)
    _last: bytes = b""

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
        self.admitted()

    def admitted(self) -> None:
        if self._immediate and not self._media and self._task is not None:
            self._start_beat()

    # Hearing a hang-up.

    def open(self, streaming: bool) -> None:
        """From here until `release`, a hang-up cancels the current task."""
        self._streaming, self._task = streaming, asyncio.current_task()
        self._board.add(self)

    def listen(self) -> None:
        if self._task is not None and self._listener is None:
            del self._board.young[self]
            self._board.watched.add(self)
            self._listener = asyncio.create_task(self._hear())
            self._set_timer()

    def interrupt(self, error: GatewayError | None = None) -> None:
        if self._task is not None and not self._interrupted:
            self._interrupted, self.interruption = True, error
            self._task.cancel()

    def release(self) -> bool:
        """Returns whether the task had been cancelled by this line, and by nobody else."""
        task, self._task, self._beat = self._task, None, None
        if task is None:
            return False
        if self._listener is None:
            del self._board.young[self]
        else:
            self._board.watched.discard(self)
            self._listener.cancel()
            self._listener = None
            if self._timer is not None:
                self._timer.cancel()
        if not self._interrupted:
            return False
        if self._beating is not None and self.interruption is None:
            self._beating.cancel()
        return task.uncancel() == 0

    async def _hear(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self.interrupt()

    # Keeping it alive.

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        busy = self._writing or self._beating is not None
        until_beat = self._interval if busy else self._wrote_at + self._interval - monotonic()
        self._timer = asyncio.get_running_loop().call_later(max(min(until_beat, self._patience), 0), self._tick)

    def _tick(self) -> None:
        quiet = monotonic() - self._wrote_at
        if self._writing or self._beating is not None:
            if quiet >= self._patience:  # A client that reads nothing must not hold a slot for ever.
                self.interrupt()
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
            self.interrupt()
        finally:
            self._beating = None

    # Writing.

    async def relay(self, reply: Reply) -> None:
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

    async def finish(self, reply: Reply) -> None:
        body = reply.body
        if not self._media:
            self._media = b"sent"
            await self._put(self._start(reply.status, _headers(reply, {b"content-length": b"%d" % len(body)})))
        elif reply.stream is None and (self._streaming or reply.status >= 400):
            body = self._as_events(reply)
        if self._beating is not None:
            await asyncio.wait([self._beating])
        await self._put({"type": "http.response.body", "body": body})

    async def fail(self, error: GatewayError) -> None:
        """Tells the client: by the status if that has not gone out, and in the body's own form if it has."""
        with contextlib.suppress(ClientDisconnect):
            if not self._media:
                return await self.finish(error_reply(error, self._dialect))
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
        if self._dialect is OPENAI and answer.get("choices"):
            return b"".join(event.raw for event in completion_events(answer))
        if self._dialect.stream_type == NDJSON:
            return Event.line(answer).raw
        raise GatewayError(502, "The backend answered a streaming call with a plain reply.", code="backend_server")

    def _start(self, status: int, headers: dict[bytes, bytes]) -> Message:
        headers[b"x-request-id"] = self._request_id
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
