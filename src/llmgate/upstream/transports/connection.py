"""One keep-alive HTTP/1.1 connection, parsed by httptools."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import cast

import httptools

from llmgate.errors import BackendError, Failure
from llmgate.upstream import failures

IDLE_SECONDS = 4.0  # llama.cpp, vLLM and SGLang close an idle connection after 5.
_HIGH_WATER = 128 * 1024
_MOST_CHUNKS = 256
_MOST_HEADER_BYTES = 256 * 1024


class Connection(asyncio.Protocol):
    """Is also the response to its current request. It returns to `idle` when that has ended cleanly."""

    def __init__(
        self, idle: "dict[Connection, None]", all_open: "set[Connection]", last_closed: Callable[[bool], None]
    ) -> None:
        self._last_closed = last_closed
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.received = 0
        self._idle = idle
        self._all_open = all_open
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._paused = False
        self._in_use = True
        self._complete = False
        self._reusable = False
        self._error: BackendError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._take: Callable[[list[bytes]], bool] | None = None
        self._patience = 0.0
        # One timer that looks at a deadline is far cheaper than a timer for each read.
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0

    def fresh_enough(self) -> bool:
        return monotonic() < self._deadline

    async def send(self, head: bytes, body: bytes, timeout: float) -> None:
        self.status = self.received = 0
        self.headers = {}
        self._in_use, self._complete, self._reusable = True, False, False
        try:
            if self._transport.is_closing():
                raise failures.died()
            # On the loop's next turn, so that a busy gateway makes its system calls in a row, with its caches warm.
            # Writing at once costs a request 6% more CPU (see docs/benchmarks.md).
            self._loop.call_soon(self._write, head, body)
            while not self.status:
                await self._wait(timeout)
        except BaseException:
            self.close()
            raise

    async def read(self, timeout: float) -> bytes:
        while not self._chunks:
            if self._complete:
                return b""
            await self._wait(timeout)
        data = b"".join(self._chunks)
        self._chunks.clear()
        if self._paused:
            self._paused = False
            if self._error is None:
                self._transport.resume_reading()
        return data

    async def push(self, take: Callable[[list[bytes]], bool], timeout: float) -> None:
        """Gives the body's pieces to `take` as they come, and wakes no task for them.

        It returns when `take` returns False, or when only `read` can say what comes next: the end, or an error.
        """
        if not (self._chunks or self._complete or self._error):
            self._take, self._patience = take, timeout
            try:
                await self._wait(timeout)
            finally:
                self._take = None

    async def aclose(self, finished: bool = False) -> None:
        self._in_use = False
        if self._chunks or self._error or not (self._complete or finished):
            self.close()
            return
        self._deadline = monotonic() + IDLE_SECONDS
        if self._timer is None:  # A running one is never further off than that.
            self._set_timer()
        if self._complete:  # Otherwise the body's last bytes are just behind the protocol's.
            self._become_idle()

    def close(self) -> None:
        self._idle.pop(self, None)
        self._transport.abort()

    def close_unless_in_use(self) -> None:
        self._reusable = False
        if not self._in_use:
            self.close()

    def _write(self, head: bytes, body: bytes) -> None:
        if self._transport.is_closing():
            return
        if len(body) < _HIGH_WATER:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))  # It is too large to copy.

    def _become_idle(self) -> None:
        if self._reusable and not self._transport.get_write_buffer_size():
            self._idle[self] = None
        else:
            self.close()

    def _wait(self, timeout: float) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._deadline = monotonic() + timeout
        if self._timer is None or self._deadline < self._timer_due:
            self._set_timer()
        self._waiter = asyncio.Future(loop=self._loop)
        return self._waiter

    def _fail(self, error: BackendError) -> None:
        self._error = self._error or error
        self.close()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        now = monotonic()
        self._timer_due = min(self._deadline, now + IDLE_SECONDS)
        self._timer = self._loop.call_later(max(self._timer_due - now, 0), self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer = None
        if self._in_use and (self._waiter is None or self._waiter.done()):
            return  # The reader is the slow one.
        if self._deadline - monotonic() > 0.001:
            self._set_timer()
        else:
            self._fail(failures.silent())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all_open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all_open.discard(self)
        if not self._all_open:
            self._last_closed(self._complete and not self._reusable)
        if self._timer is not None:
            self._timer.cancel()
        self._parser = None  # It refers back to this object.
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not framed and exc is None and self._error is None:
            self._complete = True
        self._fail(failures.died())

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        assert self._parser is not None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(BackendError(Failure.SERVER, "its answer is not valid HTTP"))
        if not self.status and self.received > _MOST_HEADER_BYTES:
            self._fail(BackendError(Failure.SERVER, "its headers are too large"))
        if (waiter := self._waiter) is None or waiter.done():
            self._limit_buffer()
        elif self._take is None or self._complete:
            waiter.set_result(None)
        else:
            self._deadline = monotonic() + self._patience
            try:
                if not self._take(self._chunks):
                    waiter.set_result(None)
            except Exception as error:
                waiter.set_exception(error)
            self._chunks.clear()

    def _limit_buffer(self) -> None:
        """Nobody is waiting for what has come."""
        if not self._chunks:
            return
        if not self._in_use:
            self.close()
        elif not self._error and (len(self._chunks) > _MOST_CHUNKS or sum(map(len, self._chunks)) > _HIGH_WATER):
            self._paused = True
            self._transport.pause_reading()

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("an answer that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status < 200:
            self.headers = {}
        else:
            self.status = status
            self._reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            if not self._in_use:
                self._become_idle()
