"""The default transport: a pool of keep-alive connections, with no limit of its own."""

import asyncio
import contextlib
import functools
import ipaddress
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

from llmgate.errors import BackendError, Failure
from llmgate.upstream import failures
from llmgate.upstream.address import Address
from llmgate.upstream.transports.base import UpstreamRequest
from llmgate.upstream.transports.connection import Connection
from llmgate.upstream.transports.sockets import KEEPALIVE

_QUICKEST_RESTART = 0.25


class DirectTransport:
    def __init__(
        self, address: Address, tls: ssl.SSLContext | None, unix_socket: Path | None, disconnected: Callable[[], None]
    ) -> None:
        self._disconnected = disconnected
        self._address = address
        self._host = address.authority.encode()
        self._tls = tls
        self._unix_socket = unix_socket
        self._idle: dict[Connection, None] = {}
        self._open: set[Connection] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def send(self, request: UpstreamRequest) -> Connection:
        head = b"%b %b HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n%b\r\n\r\n" % (
            request.method.encode(),
            request.target,
            request.headers.pop(b"host", self._host),
            len(request.body),
            b"\r\n".join(map(b": ".join, request.headers.items())),
        )
        lost = None
        while self._idle and lost is None:
            connection, _ = self._idle.popitem()  # The newest is the least likely to be stale.
            if not connection.fresh_enough():
                connection.close()
                continue
            try:
                await connection.send(head, request.body, request.timeouts.first_byte)
                return connection
            except BackendError as error:
                if error.failure is not Failure.DIED or connection.received:
                    raise
                lost = error
        try:
            connection = await self._connect(request.timeouts.connect)
        except BackendError as error:
            # If the server is gone now, that socket was not merely stale: it died with this call in hand.
            raise (lost if lost and error.failure is Failure.UNREACHABLE else error) from None
        await connection.send(head, request.body, request.timeouts.first_byte)
        return connection

    async def aclose(self) -> None:
        for connection in list(self._open):
            connection.close_unless_in_use()
        await asyncio.sleep(0)  # Sockets close on the loop's next turn.
        self._cancel_timer()

    def _last_closed(self, announced: bool) -> None:
        """Some servers close every connection. They may have restarted only once there has been time for that."""
        self._cancel_timer()
        if announced:
            self._timer = asyncio.get_running_loop().call_later(_QUICKEST_RESTART, self._disconnected)
        else:
            self._disconnected()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def _connect(self, timeout: float) -> Connection:
        hosts = [""] if self._unix_socket else await self._resolve(timeout)
        errors = []
        for host in hosts:
            try:
                async with asyncio.timeout(timeout):
                    return await self._open_connection(host)
            except OSError as error:
                errors.append(failures.connect_failure(error))
        # `localhost` may name an IPv6 address that this machine lacks; that is not the cause to report.
        raise next((error for error in errors if "EADDRNOTAVAIL" not in error.message), errors[0])

    async def _resolve(self, timeout: float) -> list[str]:
        with contextlib.suppress(ValueError):
            return [str(ipaddress.ip_address(self._address.host))]
        lookup = asyncio.get_running_loop().getaddrinfo(self._address.host, self._address.port, type=socket.SOCK_STREAM)
        try:
            async with asyncio.timeout(timeout):
                found = await lookup
        except OSError:
            raise failures.connect_failure(socket.gaierror()) from None
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    async def _open_connection(self, host: str) -> Connection:
        loop = asyncio.get_running_loop()
        name = self._address.host if self._tls else None
        protocol = functools.partial(Connection, self._idle, self._open, self._last_closed)
        if self._unix_socket:
            path = str(self._unix_socket)
            return (await loop.create_unix_connection(protocol, path, ssl=self._tls, server_hostname=name))[1]
        port = self._address.port
        transport, connection = await loop.create_connection(protocol, host, port, ssl=self._tls, server_hostname=name)
        with contextlib.suppress(OSError, AttributeError):  # It may have closed already; sending will say so.
            for option in KEEPALIVE:
                transport.get_extra_info("socket").setsockopt(*option)
        return connection
