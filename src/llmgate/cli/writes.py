"""A transport that holds small writes until the event loop's next turn.

A reply's head and body then share a packet, and a busy gateway makes its system calls in a row. Between them, each
would push the interpreter's code out of the processor's caches. Without this, a request costs 7% more CPU
(see docs/benchmarks.md).
"""

import asyncio
from collections.abc import Callable
from typing import Any

_MOST_HELD = 16 * 1024
Held = dict[asyncio.Transport, bytes]
"""One for each server."""


class Batching:
    __slots__ = ("_closing", "_held", "_transport", "is_closing")

    def __init__(self, transport: asyncio.Transport, held: Held, closing: Callable[[], None]) -> None:
        self._transport = transport
        self._held = held
        self._closing: Callable[[], None] | None = closing
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        held, transport = self._held, self._transport
        if not held:
            asyncio.get_running_loop().call_soon(_empty, held)
        held[transport] = data = held.get(transport, b"") + data
        if len(data) > _MOST_HELD:  # The transport must see it, to ask for a pause.
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()
        if self._closing is not None:
            self._closing()

    def unbatched(self) -> asyncio.Transport:
        """For a stream's chunks, which have nothing to share a packet with."""
        self._flush()
        return self._transport

    def forget_protocol(self) -> None:
        """Or the two would keep each other, and their buffers, until the garbage collector ran."""
        self._closing = None

    def _flush(self) -> None:
        if (data := self._held.pop(self._transport, b"")) and not self.is_closing():
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _empty(held: Held) -> None:
    writes = held.copy()
    held.clear()
    for transport, data in writes.items():
        if not transport.is_closing():
            transport.write(data)
