"""An HTTP client's side of a call: its body, the reply, and the beats that keep its connection alive."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from llmgate.config.settings import Settings
from llmgate.errors import GatewayError
from llmgate.headers import Headers
from llmgate.protocol.events import Event
from llmgate.reply import PushingStream, Reply
from llmgate.request import Requester
from llmgate.routes import ModelRoute
from llmgate.server import response
from llmgate.server.disconnect import DisconnectWatch, DisconnectWatches
from llmgate.server.memory import Memory
from llmgate.server.outbox import PIECE, Outbox
from llmgate.server.request import read_body, with_deadline

_CATCH_UP_SECONDS = 5


class _Unknown:
    """Stands for the state of a server that does not show it."""

    write_paused = more_body = True


class HttpRequester(DisconnectWatch, Requester):
    caller = ""
    _held = 0
    _held_unread = 0
    _finishing = False
    _streaming = False
    _media = b""
    """The content type that went out with the status."""
    _outbox: Outbox | None = None
    _timer: asyncio.TimerHandle | None = None
    _beat: Callable[[], bytes] | None = None
    _number: Callable[[Event], Event] | None = None
    _interval = math.inf
    _immediate = False
    _opening = b""
    _last = b""

    def __init__(
        self,
        watches: DisconnectWatches,
        receive: Receive,
        send: Send,
        headers: Headers,
        route: ModelRoute,
        call_id: str,
        settings: Settings,
        memory: Memory,
    ) -> None:
        super().__init__(watches, receive)
        self._send, self._headers, self._route, self._call_id = send, headers, route, call_id
        self._settings, self._memory, self._wrote_at = settings, memory, monotonic()
        # uvicorn shows whether a read or a write would block. One that would not needs no timer and no outbox.
        self._cycle: Any = getattr(send, "__self__", _Unknown)
        self._flow = getattr(self._cycle, "flow", _Unknown)

    # What plugins may ask.

    @property
    def started(self) -> bool:
        return bool(self._media)

    def keep_alive(
        self,
        interval: float,
        beat: Callable[[], bytes],
        *,
        immediate: bool = False,
        number: Callable[[Event], Event] | None = None,
    ) -> None:
        self._interval, self._beat, self._immediate, self._number = interval, beat, immediate, number
        if self._listener is not None:
            self._set_timer()

    def queued(self) -> None:
        self.listen()
        self.accepted()

    def accepted(self) -> None:
        if self._immediate and not self._media and self._task is not None:
            self._send_beat()

    def hold(self, size: int) -> None:
        self._memory.take(self.caller, size, self._held, self._settings.limits, finishing=self._finishing)
        self._held += size

    async def wait_to_hold(self, size: int) -> None:
        deadline = monotonic() + _CATCH_UP_SECONDS
        while monotonic() < deadline:
            with contextlib.suppress(GatewayError):
                return self.hold(size)
            self._finishing = self._memory.finishing.setdefault(self.caller, self) is self
            await asyncio.sleep(0.05)
        return self.hold(size)

    # What the pipeline asks. `finish` is below.

    def read_body(self, caller: str, limit: int) -> Coroutine[Any, Any, bytes]:
        self.caller, receive = caller, self._receive
        if getattr(self._cycle, "more_body", True):
            receive = with_deadline(receive, self._settings.timeouts.upload)
        return read_body(receive, self._headers.raw, limit, self.hold)

    def turn_to_parse(self) -> asyncio.Lock:
        return self._memory.parsing

    def cancel_on_hang_up(self, streaming: bool) -> AbstractContextManager[None]:
        self._streaming = streaming
        return self

    def caused(self, error: Exception) -> bool:
        return isinstance(error, ClientDisconnect)

    def close(self) -> None:
        if self._outbox is not None:
            self._outbox.close()
            self._outbox = None  # It refers back to this object.
        if self._finishing:
            self._finishing = False
            del self._memory.finishing[self.caller]
        if self._held:
            self._memory.give_back(self.caller, self._held)
            self._held = 0

    # Keeping the connection alive.

    def listen(self) -> None:
        if self._task is not None and self._listener is None:
            super().listen()
            self._set_timer()

    def stop_watching(self) -> bool:
        self._beat = None
        if self._timer is not None:
            self._timer.cancel()
        return super().stop_watching()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        until_beat, patience = self._wrote_at + self._interval - monotonic(), self._settings.timeouts.client
        self._timer = asyncio.get_running_loop().call_later(max(min(until_beat, patience / 2), 0), self._tick)

    def _tick(self) -> None:
        now, outbox = monotonic(), self._outbox
        if outbox is not None and outbox.busy:
            self._wrote_at = now  # A beat would only join the queue.
            if now - outbox.moved_at >= self._settings.timeouts.client:
                self.cancel()
        elif now - self._wrote_at >= self._interval - 0.001:
            self._send_beat()
        self._set_timer()

    def _send_beat(self) -> None:
        self._wrote_at, head = monotonic(), None
        if self._beat is not None:
            if not self._media:
                self._media = self._route.dialect.stream_type.encode() if self._streaming else b"application/json"
                head = self._start(200, {b"content-type": self._media} | response.UNBUFFERED)
            self._last = self._beat()
            self._opening = self._opening or self._last
            self._queue(self._last, head)

    # Writing.

    async def write_stream(self, reply: Reply) -> None:
        """Writes a stream's events. `finish` ends it."""
        assert reply.stream is not None
        if not self._media:
            self._media = reply.headers.raw.get(b"content-type", b"application/octet-stream")
            if not (self._streaming and self._media.startswith(response.EVENT_TYPES)):
                self._beat, self._interval = None, math.inf
            head = self._start(reply.status, response.headers_of(reply, response.UNBUFFERED))
            if self._flow.write_paused:
                self._queue(b"", head)
            else:
                await self._send(head)
        flow, number = self._flow, self._number
        pushes = number is None and getattr(self._cycle, "chunked_encoding", False)  # Only uvicorn shows its socket.
        async for events in reply.stream:
            if number is not None:
                events = list(map(number, events))
            self._last = body = events[0].raw if len(events) == 1 else b"".join([event.raw for event in events])
            self._wrote_at, self._opening = monotonic(), self._opening or body
            if flow.write_paused or (self._outbox is not None and self._outbox.busy) or len(body) > PIECE:
                self._queue(body)
            else:
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
                if pushes and isinstance(reply.stream, PushingStream) and not flow.write_paused:
                    transport = self._cycle.transport
                    self._socket = transport.unbatched() if hasattr(transport, "unbatched") else transport
                    await reply.stream.push(self._write_chunk)
            if (outbox := self._outbox) is not None and outbox.size > self._held_unread + PIECE:
                await self._make_room(outbox)

    def _write_chunk(self, events: Sequence[Event]) -> bool:
        """Writes to the socket itself, since ASGI's `send` needs a task. Returns whether the client keeps up."""
        self._last = body = events[0].raw if len(events) == 1 else b"".join([event.raw for event in events])
        self._wrote_at = monotonic()
        if (self._outbox is not None and self._outbox.busy) or len(body) > PIECE:
            self._queue(body)
            return False
        if body and not self._socket.is_closing():
            self._socket.write(b"%x\r\n%b\r\n" % (len(body), body))
        return not self._flow.write_paused

    async def finish(self, reply: Reply) -> bool:
        body, head = reply.body, None
        if not self._media:
            self._media = b"application/octet-stream"  # Once a whole reply has begun, no error can be added to it.
            head = self._start(reply.status, response.headers_of(reply, {b"content-length": b"%d" % len(body)}))
        elif reply.stream is None and (self._streaming or reply.status >= 400):
            body = response.as_events(reply, self._route.dialect)
        if self._flow.write_paused or self._outbox is not None or len(body) > PIECE:
            if not await self._flush(self._queue(body, head, last=True)):
                raise ClientDisconnect
        else:
            if head is not None:
                await self._send(head)
            await self._send({"type": "http.response.body", "body": body})
        return True

    async def fail(self, error: GatewayError) -> None:
        """Tells the client: by the status if that has not gone out, and in the body's own form if it has."""
        if not self._media:
            return await self.answer(response.error_reply(error, self._route.dialect))
        body = response.late_error(error, self._route.dialect, self._media, self._opening, self._last)
        await self._flush(self._queue(body, last=bool(body)))
        return None

    async def answer(self, reply: Reply) -> None:
        """Sends a whole reply that is no call's, to a client that may have left."""
        try:
            with contextlib.suppress(ClientDisconnect):
                await self.finish(reply)
        finally:
            self.close()

    def _queue(self, body: bytes, head: Message | None = None, *, last: bool = False) -> Outbox:
        self._outbox = outbox = self._outbox or Outbox(self._send, self.cancel)
        outbox.add(body, head, last=last)
        return outbox

    async def _flush(self, outbox: Outbox) -> bool:
        self._watches.flushing.add(outbox)
        try:
            return await outbox.drain(0, self._settings.timeouts.client)
        finally:
            self._watches.flushing.discard(outbox)

    async def _make_room(self, outbox: Outbox) -> None:
        """Lets the outbox grow. If it may not, the client has a moment to catch up, and then loses its slots."""
        if not self._route.gated:  # It has no slot to free, so a download goes at the client's pace.
            if not await outbox.drain(0, self._settings.timeouts.client):
                raise ClientDisconnect
            return
        more, limit = outbox.size - self._held_unread, self._settings.limits.unread_bytes
        if outbox.size <= limit:
            with contextlib.suppress(GatewayError):
                self.hold(more)
                self._held_unread += more
                return
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                if not await outbox.drain(outbox.size * 3 // 4, self._settings.timeouts.client):
                    raise ClientDisconnect
        except TimeoutError:
            name = "unread_bytes" if outbox.size > limit else "caller_bytes"
            message = f"The client reads too slowly, and has {outbox.size} bytes still to read (limits.{name})."
            raise GatewayError(408, message, code="client_too_slow") from None

    def _start(self, status: int, headers: dict[bytes, bytes]) -> Message:
        headers[b"x-request-id"] = self._call_id.encode()
        return {"type": "http.response.start", "status": status, "headers": list(headers.items())}
