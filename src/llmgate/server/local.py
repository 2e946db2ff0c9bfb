"""With no authenticator, the gateway serves only clients on this machine, unless the operator opens it."""

import ipaddress
from functools import lru_cache

from starlette.types import Scope

from llmgate.errors import GatewayError
from llmgate.headers import Headers
from llmgate.pipeline import KNOWN_CALLER

# A proxy on this machine connects from loopback, whoever its own client is.
_FORWARDING = frozenset(
    {b"forwarded", b"via", b"x-real-ip", b"cf-connecting-ip", b"true-client-ip"}
    | {b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-forwarded-server"}
)


def check_host(headers: Headers, hosts: tuple[str, ...]) -> None:
    """With no key to ask for, a page that rebinds its own name to 127.0.0.1 is told apart only by `Host`."""
    if (name := _host_name(headers.raw.get(b"host", b""))) and name not in hosts:
        message = f"The host name {name[:100]!r} is not this gateway's. List it in `hosts`, or turn on `auth`."
        raise GatewayError(403, message, code="host_not_allowed")


def check_local(scope: Scope, headers: Headers, hosts: tuple[str, ...]) -> None:
    if KNOWN_CALLER in scope:
        return
    peer, name = (scope.get("client") or ("",))[0], _host_name(headers.raw.get(b"host", b""))
    if peer not in ("", "testclient") and not is_loopback(peer):
        why = "it comes from another address"
    elif not _FORWARDING.isdisjoint(headers.raw):
        why = "it came through a proxy"
    elif name and not is_loopback(name) and name not in hosts and not _without_socket(scope):
        why = f"its Host is {name[:100]!r}, which is not in `hosts`"
    else:
        return
    message = (
        f"This gateway has no authenticator, so it serves only local clients, and this one is not: {why}. "
        "Its operator can list `auth`, or set `open = true`."
    )
    raise GatewayError(403, message, code="not_open")


@lru_cache(256)
def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".") == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _host_name(header: bytes) -> str:
    host = header[:300].decode("latin-1").lower()
    return (host if host.endswith("]") else host.rpartition(":")[0] or host).strip("[]")


def _without_socket(scope: Scope) -> bool:
    """A server gives the address that it listens on. A test client in this process gives its URL's host name."""
    listening = (scope.get("server") or ("",))[0]
    try:
        ipaddress.ip_address(listening)
    except ValueError:
        return bool(listening) and bool(scope.get("client"))
    return False
