"""uvicorn's HTTP protocol, with small writes held until the event loop's next turn.

A reply's head and body then share a packet, and a busy gateway makes its system calls in a row. Between them, each
would push the interpreter's code out of the processor's caches. Without this, a request costs 9% more CPU (see
docs/benchmarks.md).
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HELD = 16 * 1024
Outbox = dict[asyncio.Transport, bytes]


def batching_protocol() -> type[asyncio.Protocol]:
    """For one server."""
    outbox: Outbox = {}

    class Protocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(cast(asyncio.Transport, _Batching(transport, outbox)))

    return Protocol


class _Batching:
    __slots__ = ("_outbox", "_transport", "is_closing")

    def __init__(self, transport: asyncio.Transport, outbox: Outbox) -> None:
        self._transport = transport
        self._outbox = outbox
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        outbox, transport = self._outbox, self._transport
        if not outbox:
            asyncio.get_running_loop().call_soon(_empty, outbox)
        outbox[transport] = data = outbox.get(transport, b"") + data
        if len(data) > _MOST_HELD:  # The transport must see it, to ask for a pause.
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if (data := self._outbox.pop(self._transport, b"")) and not self.is_closing():
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _empty(outbox: Outbox) -> None:
    held = outbox.copy()
    outbox.clear()
    for transport, data in held.items():
        if not transport.is_closing():
            transport.write(data)
