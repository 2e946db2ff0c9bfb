"""Makes a backend of every address of a name, or of every SRV record."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.resolver

from llmgate import Backend, ConfigError, Gateway, Seconds, checked, fan_out, hookimpl
from llmgate_mesh.network import addresses_of
from llmgate_mesh.topology import digest, host_port

logger = logging.getLogger("llmgate")

_FAMILIES = {
    "auto": (socket.AF_UNSPEC, ("A", "AAAA")),
    "any": (socket.AF_UNSPEC, ("A", "AAAA")),
    "ipv4": (socket.AF_INET, ("A",)),
    "ipv6": (socket.AF_INET6, ("AAAA",)),
}
_BACKUP_OVERFLOW_AFTER = 5


class _Server(NamedTuple):
    host: str
    port: int
    weight: int = 1
    backup: bool = False


class Dns:
    """Finds backends in DNS, and looks them up again at intervals."""

    @checked
    def __init__(
        self,
        url: str,
        backend: Mapping[str, Any] | None = None,
        interval: Seconds = 10,
        timeout: Seconds = 5,
        family: Literal["auto", "any", "ipv4", "ipv6"] = "auto",
        nameservers: Sequence[str] = (),
    ) -> None:
        self._options = dict(backend or {})
        if fixed := self._options.keys() & {"url", "socket", "app", "self"}:
            raise ConfigError(f"backend cannot set {min(fixed)!r}: DNS says where each one is.")
        example = Backend(url, **self._options)
        self._url = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        self._host, self._port = example.address.host, example.address.port
        self._label = example.name or next((part for part in self._host.split(".") if part[:1] != "_"), "dns")
        self._interval = interval
        self._timeout = timeout
        self._family, self._record_types = _FAMILIES[family]
        self._one_family = family == "auto"
        self._nameservers = [_nameserver(text) for text in nameservers]
        self._servers: list[_Server] = []
        self._problem = ""

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        if problems := self.check(gateway):
            raise ConfigError(problems[0])
        if gateway.running:  # A reload must not swap working backends for ones that cannot join.
            gateway.pool.check(self._backend(_Server(self._host, self._port), gateway))
        known = gateway.stores.kept.setdefault("mesh.dns", {})

        async def refresh() -> None:
            if servers := await self._try_look_up():
                known[self._url] = servers
            self._servers = known.get(self._url, [])
            gateway.pool.sync(self, [self._backend(server, gateway) for server in self._servers], strict=False)

        async def refresh_loop() -> None:
            while True:
                await asyncio.sleep(self._interval)
                await refresh()

        await refresh()
        async with fan_out() as tasks:
            tasks.start_soon(refresh_loop)
            yield

    @hookimpl
    def status(self) -> dict[str, Any]:
        return {"name": self._host, "servers": len(self._servers), "problem": self._problem}

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        """A plugin may add a kind, so only the gateway can tell that one is unknown."""
        try:
            gateway.pool.check(Backend("localhost", kind=self._options.get("kind")))
        except ConfigError as error:
            return [f"backend.{error}"]
        return []

    def _backend(self, server: _Server, gateway: Gateway) -> Backend:
        where = host_port(server.host, server.port)
        login, at, _ = self._url.netloc.rpartition("@")
        options: dict[str, Any] = {"weight": server.weight}
        if server.backup:
            options["overflow_after"] = _BACKUP_OVERFLOW_AFTER
        # Clients see a backend's name, so it is not the address.
        options |= self._options | {"name": f"{self._label}-{digest(self._host + where + self._url.path)}"}
        if "ca_file" in options:
            options["ca_file"] = gateway.directory / options["ca_file"]
        url = self._url
        return Backend(f"{url.scheme}://{login}{at}{where}{url.path}?{url.query}", **options)

    async def _try_look_up(self) -> list[_Server]:
        """Empty if it failed. A name that has gone counts as a failure: `health` evicts what has really stopped."""
        servers: list[_Server] = []
        try:
            async with asyncio.timeout(self._timeout):
                servers = await self._look_up()
            problem = "" if servers else "it has no records"
        except (TimeoutError, dns.exception.Timeout):
            problem = f"no answer came within {self._timeout:g} s"
        except dns.resolver.NXDOMAIN:
            problem = "there is no such name"
        except (OSError, dns.exception.DNSException) as error:
            problem = str(error).rstrip(".")
        if problem and problem != self._problem:
            logger.warning("Looking up %s failed, so the last good list stays: %s.", self._host, problem)
        self._problem = problem
        return servers

    async def _look_up(self) -> list[_Server]:
        if not self._host.startswith("_"):
            return [_Server(address, self._port) for address in await self._addresses(self._host)]
        records = [r for r in await self._records(self._host, "SRV") if r.target != dns.name.root and r.port]
        best = min((record.priority for record in records), default=0)
        servers = []
        for record in records:
            # A certificate is for the target's name, and not for its addresses.
            target = record.target.to_text(omit_final_dot=True)
            with suppress(dns.resolver.NXDOMAIN):  # One record that outlived its target must not hide the others.
                hosts = [target] if self._url.scheme == "https" else await self._addresses(f"{target}.")
                servers += [_Server(host, record.port, record.weight or 1, record.priority > best) for host in hosts]
        return [server for server in servers if "\\" not in server.host]

    async def _addresses(self, name: str) -> list[str]:
        found = await self._all_addresses(name)
        # A server with both kinds of address would be two backends, and get twice its slots.
        ipv4 = [address for address in found if ":" not in address]
        return ipv4 if ipv4 and self._one_family else found

    async def _all_addresses(self, name: str) -> list[str]:
        if self._nameservers:
            return [record.address for kind in self._record_types for record in await self._records(name, kind)]
        try:
            return await addresses_of(name, self._family)
        except socket.gaierror as error:
            if error.errno == socket.EAI_NONAME:
                raise dns.resolver.NXDOMAIN from None
            raise

    async def _records(self, name: str, kind: str) -> list[Any]:
        resolver = dns.asyncresolver.Resolver(configure=not self._nameservers)
        if self._nameservers:
            resolver.nameservers = self._nameservers
        return list(await resolver.resolve(name, kind, search=True, raise_on_no_answer=False, lifetime=self._timeout))


def _nameserver(text: str) -> dns.nameserver.Nameserver:
    try:
        parts = urlsplit(f"//[{text}]" if text.count(":") > 1 and "[" not in text else f"//{text}")
        return dns.nameserver.Do53Nameserver(str(ipaddress.ip_address(parts.hostname or "")), parts.port or 53)
    except ValueError:
        raise ConfigError(f"nameservers: {text!r} is not an IP address, with or without a port.") from None
