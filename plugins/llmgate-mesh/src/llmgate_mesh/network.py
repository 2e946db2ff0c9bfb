"""An httpx transport that connects only to addresses in the networks that it was given."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import httpcore
import httpx

from llmgate import BackendError, ConfigError, Failure

# Shorter than the 5 s for which most servers keep an idle connection, so that we never reuse one as it closes.
_IDLE_SECONDS = 2
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]


@dataclass(frozen=True)
class Networks:
    blocks: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...]

    @classmethod
    def parse(cls, blocks: Iterable[str]) -> Networks:
        try:
            return cls(tuple(ipaddress.ip_network(block.strip()) for block in blocks))
        except ValueError as error:
            raise ConfigError(f"networks: {error}. Write one as 10.0.0.0/24.") from None

    def __contains__(self, text: str) -> bool:
        address = ipaddress.ip_address(text)
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in block for block in self.blocks)


ANYWHERE = Networks.parse(["0.0.0.0/0", "::/0"])
"""For an address that the operator wrote down."""


class OutsideNetworksError(BackendError):
    def __init__(self) -> None:
        super().__init__(Failure.UNREACHABLE, "its address is outside `networks`")


@dataclass
class GuardedTransport(httpx.AsyncBaseTransport):
    """Two are equal if their networks are, which lets a backend's options be compared."""

    networks: Networks

    def __post_init__(self) -> None:
        self._pool = httpcore.AsyncConnectionPool(
            max_connections=None, keepalive_expiry=_IDLE_SECONDS, network_backend=_GuardedNetworkBackend(self.networks)
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        outgoing = httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.content,
            extensions=request.extensions,
        )
        with _httpx_errors():
            response = await self._pool.handle_async_request(outgoing)
        return httpx.Response(response.status, headers=response.headers, stream=_Stream(response))

    async def aclose(self) -> None:
        """Only what is idle: a backend that left the pool and came back has this transport in two sets of calls."""
        for connection in self._pool.connections:
            if connection.is_idle():
                await connection.aclose()


async def addresses_of(host: str, family: int = socket.AF_UNSPEC) -> list[str]:
    """What the system's resolver says. Raises `OSError`."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, family=family, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


class _GuardedNetworkBackend(httpcore.AsyncNetworkBackend):
    """Connects to the very address that it checked, so a name cannot change its meaning in between."""

    def __init__(self, networks: Networks) -> None:
        self._networks = networks

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Any = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            allowed = [address for address in await addresses_of(host) if address in self._networks]
        except OSError as error:
            raise httpcore.ConnectError from error
        if not allowed:
            raise OutsideNetworksError
        sockets = httpcore.AnyIOBackend()
        for address in allowed[:-1]:
            with contextlib.suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await sockets.connect_tcp(address, port, timeout, socket_options=_KEEPALIVE)
        return await sockets.connect_tcp(allowed[-1], port, timeout, socket_options=_KEEPALIVE)


class _Stream(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _httpx_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


@contextlib.contextmanager
def _httpx_errors() -> Iterator[None]:
    try:
        yield
    except (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
        # httpx has a class of the same name for each.
        raise getattr(httpx, type(error).__name__, httpx.TransportError)(str(error)) from error
