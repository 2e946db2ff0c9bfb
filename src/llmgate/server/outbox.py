"""What a client has yet to take. A call writes here and goes on, so that a slow reader does not hold a slot."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

from starlette.types import Message, Send

PIECE = 256 * 1024
"""The most that is handed to the server at once, since its own buffer has no limit."""


class Outbox:
    def __init__(self, send: Send, client_left: Callable[[], None]) -> None:
        self.size = 0
        self.busy = False
        """Whether it has something that the server has not yet taken."""
        self.closed = False
        self.moved_at = monotonic()
        self._send, self._client_left = send, client_left
        self._head: Message | None = None
        self._bodies: deque[bytes | memoryview] = deque()
        self._ends = False
        self._added, self._moved = asyncio.Event(), asyncio.Event()
        self._failure: Exception | None = None
        self._writer = asyncio.create_task(self._write())

    def add(self, body: bytes, head: Message | None = None, *, last: bool = False) -> None:
        if self._failure is not None:
            raise self._failure
        if not self.busy:
            self.busy, self.moved_at = True, monotonic()
        self._head, self._ends = self._head or head, last
        if len(body) > PIECE:
            self._bodies += (memoryview(body)[start : start + PIECE] for start in range(0, len(body), PIECE))
        elif body:
            self._bodies.append(body)
        self.size += len(body)
        self._added.set()

    async def drain(self, size: int, patience: float) -> bool:
        """Waits until it holds at most `size` bytes. False if the client left, or took nothing for `patience` s."""
        while self.busy and not self.closed and (self.size > size or not size):
            self._moved.clear()
            try:
                await asyncio.wait_for(self._moved.wait(), self.moved_at + patience - monotonic())
            except TimeoutError:
                return False
        if self._failure is not None:
            raise self._failure
        return not self.closed

    def close(self) -> None:
        self.closed = True
        self._bodies.clear()
        self._writer.cancel()
        self._moved.set()

    async def _write(self) -> None:
        try:
            while await self._added.wait():
                if self._head is not None:
                    await self._send(self._head)
                    self._head = None
                while self._bodies or self._ends:
                    body = self._piece()
                    last, self._ends = self._ends and not self._bodies, self._ends and bool(self._bodies)
                    await self._send({"type": "http.response.body", "body": body, "more_body": not last})
                    self.size, self.moved_at = self.size - len(body), monotonic()
                    self._moved.set()
                self.busy = False
                self._added.clear()
                self._moved.set()
        except OSError:  # How some servers say that the client is gone.
            self._client_left()
        except Exception as error:
            self._failure = error
        finally:
            self.closed = True
            self._moved.set()

    def _piece(self) -> bytes:
        pieces, size = [], 0
        while self._bodies and size < PIECE:
            pieces.append(self._bodies.popleft())
            size += len(pieces[-1])
        return b"".join(pieces)
