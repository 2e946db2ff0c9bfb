"""An httpx transport that connects only to addresses in the networks that it was given."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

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
    def parse(cls, blocks: Iterable[str]) -> Self:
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
class GuardedTransport(httpx.AsyncHTTPTransport):
    """Two are equal if their networks are, which lets a backend's options be compared."""

    networks: Networks

    def __post_init__(self) -> None:
        # httpx has no option for a network backend. Its `__init__` never runs, so there is no unguarded pool.
        self._pool = httpcore.AsyncConnectionPool(
            max_connections=None, keepalive_expiry=_IDLE_SECONDS, network_backend=_GuardedNetworkBackend(self.networks)
        )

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
        self, host: str, port: int, timeout: float | None = None, *rest: Any, **options: Any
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
