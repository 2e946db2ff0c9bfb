import contextlib
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from llmgate import Gateway, Record, hookimpl
from llmgate.testing.server import SimulatedServer
from llmgate.testing.sockets import Served, serve, until

ServerEntry = SimulatedServer | tuple[SimulatedServer, Mapping[str, Any]]


class Recorder:
    """A plugin that keeps every record."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    @hookimpl
    def observe(self, record: Record) -> None:
        self.records.append(record)


@dataclass
class Rig:
    """A gateway, its simulated servers and a client, on loopback sockets."""

    gateway: Gateway
    url: str
    client: httpx.AsyncClient
    servers: list[SimulatedServer]
    sockets: list[Served]
    """Each server's, to `kill` and `start`."""
    records: list[Record]

    async def chat(
        self, text: str = "Hello", *, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> httpx.Response:
        return await self.client.post("/v1/chat/completions", json=chat_body(text, **fields), headers=headers)

    def stream(
        self, text: str = "Hello", *, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> contextlib.AbstractAsyncContextManager[httpx.Response]:
        """A streamed chat. Leaving the block early hangs up."""
        body = chat_body(text, stream=True, **fields)
        return self.client.stream("POST", "/v1/chat/completions", json=body, headers=headers)

    async def idle(self) -> None:
        """Waits until nothing holds a slot, at the gateway or at a server."""
        await until(lambda: not any(b.in_flight for b in self.gateway.pool) and not any(s.active for s in self.servers))
        slots = (await self.gateway.status()).get("slots", {})
        assert not self.gateway.waiting, f"calls are still waiting: {self.gateway.waiting}"
        assert not slots.get("waiting") and not any(slots.get("in_use", {}).values()), f"slots have leaked: {slots}"


def chat_body(text: str = "Hello", **fields: Any) -> dict[str, Any]:
    return {"model": "sim", "messages": [{"role": "user", "content": text}], **fields}


def loopback_client(url: str = "", **options: Any) -> httpx.AsyncClient:
    """With no limit on connections, no proxy from the environment, and no time spent loading certificates."""
    limits, tls = httpx.Limits(max_connections=None), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    options.setdefault("timeout", 30)
    return httpx.AsyncClient(base_url=url, limits=limits, trust_env=False, verify=tls, **options)


@contextlib.asynccontextmanager
async def rig(*servers: ServerEntry, plugins: Iterable[object] = (), **settings: Any) -> AsyncIterator[Rig]:
    """A server may come with its backend's options, as in `(server, {"tags": ...})`. They are named a, b, c..."""
    entries = [entry if isinstance(entry, tuple) else (entry, {}) for entry in servers or [SimulatedServer()]]
    recorder = Recorder()
    async with contextlib.AsyncExitStack() as stack:
        sockets = [await stack.enter_async_context(serve(server, lifespan="off")) for server, _ in entries]
        backends = [
            {"name": chr(ord("a") + index), "url": sockets[index].url, **options}
            for index, (_, options) in enumerate(entries)
        ]
        settings.setdefault("open", True)
        gateway = Gateway(backends, [*plugins, recorder], **settings)
        front = await stack.enter_async_context(serve(gateway))
        client = await stack.enter_async_context(loopback_client(front.url))
        yield Rig(gateway, front.url, client, [server for server, _ in entries], sockets, recorder.records)
