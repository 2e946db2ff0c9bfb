"""Serves an ASGI app on a real loopback socket, in the running event loop."""

import asyncio
import contextlib
import socket
import struct
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from llmgate.protocol import Json


class Served:
    """An app on a socket. If it raises `ConnectionResetError`, that connection is reset."""

    def __init__(self, app: ASGIApp, options: Json) -> None:
        self._app = app
        self._options: Json = {"host": "127.0.0.1", "port": 0, "lifespan": "auto", "timeout_keep_alive": 5} | options
        self._server: uvicorn.Server | None = None
        self._reserved = contextlib.ExitStack()

    @property
    def port(self) -> int:
        return int(self._options["port"])

    @property
    def url(self) -> str:
        return f"{'https' if self._options.get('ssl_certfile') else 'http'}://127.0.0.1:{self.port}"

    @property
    def connections(self) -> int:
        return len(self._server.server_state.connections) if self._server else 0

    async def start(self) -> None:
        """After `kill`, it comes back on the same port."""
        config = uvicorn.Config(
            self._serve, interface="asgi3", ws="none", log_config=None, access_log=False, **self._options
        )
        config.load()
        self._server = server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup()
        self._reserved.close()
        if not config.uds:
            self._options["port"] = server.servers[0].sockets[0].getsockname()[1]

    async def kill(self) -> None:
        """As `kill -9` would: connections are reset, and new ones are refused."""
        server, self._server = self._server, None
        if server is None:
            return
        for listener in server.servers:
            bound = [(each.family, each.getsockname()) for each in listener.sockets]
            await stop_listening(listener)
            for family, address in bound:
                self._reserve(family, address)
        for _ in range(3):  # A connection that was just accepted takes a few turns of the loop to show.
            for connection in list(server.server_state.connections):
                _reset(connection.transport)
            await asyncio.sleep(0)
        if server.server_state.tasks:
            _, stuck = await asyncio.wait(server.server_state.tasks, timeout=2)
            for task in stuck:
                task.cancel()
        await server.lifespan.shutdown()

    def _reserve(self, family: socket.AddressFamily, address: Any) -> None:
        """Or the port could be given to another socket, which would then get this server's calls."""
        if sys.platform == "linux" and family != socket.AF_UNIX:  # Elsewhere a bound port may not refuse at once.
            holder = self._reserved.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ConnectionResetError:
            await asyncio.sleep(0.02)  # A reset would overtake what has been written.
            connections: set[Any] = self._server.server_state.connections if self._server else set()
            for connection in [connection for connection in connections if connection.scope is scope]:
                _reset(connection.transport)
            while (await receive())["type"] != "http.disconnect":
                pass


async def stop_listening(listener: asyncio.Server) -> None:
    """A plain `close` makes asyncio abandon, still open, a connection that it accepted in the last turn of the loop."""
    for each in listener.sockets:
        listener.get_loop().remove_reader(each.fileno())
    try:
        await asyncio.sleep(0)
    finally:
        listener.close()


def _reset(transport: asyncio.Transport) -> None:
    with contextlib.suppress(OSError, AttributeError):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


@contextlib.asynccontextmanager
async def serve(app: ASGIApp, **uvicorn_options: Any) -> AsyncIterator[Served]:
    served = Served(app, uvicorn_options)
    await served.start()
    try:
        yield served
    finally:
        with served._reserved:
            await served.kill()


async def until(condition: Callable[[], object], timeout: float = 10) -> None:
    """Waits for a condition, where a test would otherwise sleep."""
    deadline = asyncio.get_running_loop().time() + timeout
    while not condition():
        if asyncio.get_running_loop().time() > deadline:
            raise AssertionError(f"the condition did not come true within {timeout:g} s")
        await asyncio.sleep(0.005)
