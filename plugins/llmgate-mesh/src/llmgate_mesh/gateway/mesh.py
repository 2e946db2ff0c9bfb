"""The `mesh` plugin: makes a backend of each route whose nodes are all trusted and alive."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import anyio
from msgspec import Meta

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    ConfigError,
    Count,
    Endpoint,
    Failure,
    Gateway,
    GatewayError,
    NoBackendError,
    Record,
    Reply,
    Replying,
    Seconds,
    Stage,
    checked,
    fan_out,
    hookimpl,
)
from llmgate_mesh.client import MIB, Client, secret
from llmgate_mesh.gateway.admin import admin_endpoints
from llmgate_mesh.gateway.audit import Sampler
from llmgate_mesh.gateway.backend import RouteBackend
from llmgate_mesh.gateway.directory import Directory
from llmgate_mesh.gateway.lookup import Lookup
from llmgate_mesh.gateway.roster import Roster
from llmgate_mesh.gateway.trust import PREFIX, Losses, Trust, deterministic, memo_key
from llmgate_mesh.network import ANYWHERE, Networks
from llmgate_mesh.topology import MOST_ROUTES, Route

logger = logging.getLogger("llmgate")

_A_NODE_MAY_BE_GONE = (Failure.UNREACHABLE, Failure.DIED, Failure.SERVER, Failure.TIMEOUT)


class Mesh:
    """Serves models from the nodes of a mesh, which a tracker or the configuration lists."""

    @checked
    def __init__(
        self,
        models: Annotated[list[str], Meta(min_length=1)],
        networks: Annotated[list[str], Meta(min_length=1)],
        tracker: str | None = None,
        routes: Sequence[Route] = (),
        key: str | None = None,
        redundancy: Annotated[int, Meta(gt=0, le=MOST_ROUTES)] = 3,
        slots: Count = 4,
        tags: Mapping[str, str] | None = None,
        interval: Seconds = 5,
        timeout: Seconds = 5,
        banned_nodes: Sequence[str] = (),
        banned_wallets: Sequence[str] = (),
        quarantine_after: Count | None = None,
        audit_file: Path | None = None,
        audit_rate: Annotated[float, Meta(gt=0, le=1)] = 0.01,
        audit_bytes: Count = 64 * MIB,
    ) -> None:
        if tracker is None and not routes:
            raise ConfigError("give a `tracker`, or fixed `routes`.")
        if unlisted := {route.model for route in routes} - set(models):
            raise ConfigError(f"a route has the model {min(unlisted)!r}, which `models` does not list.")
        self._models = dict.fromkeys(models).keys()
        self._networks = Networks.parse(networks)
        self._key = None if key is None else secret(key, "key")
        self._slots = slots
        self._tags = tags or {}
        self._interval = interval
        self._trust = Trust(banned_nodes, banned_wallets)
        self._losses = Losses(quarantine_after) if quarantine_after else None
        self._sampler = Sampler(audit_file, audit_rate, audit_bytes) if audit_file else None
        lookup = None if tracker is None else Lookup(tracker, redundancy, Client(ANYWHERE, self._key, timeout))
        prober = Client(self._networks, self._key, timeout)
        self._directory = Directory(models, routes, lookup, prober, self._trust)

    # Finding routes.

    @hookimpl
    @contextlib.asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        if self._sampler:
            self._sampler.open()
        self._gateway, self._stale = gateway, asyncio.Event()
        self._directory.resume(gateway.stores.kept.setdefault("mesh.listings", {}))
        unfollow = gateway.stores.follow(PREFIX, self._obey)
        try:
            await self._refresh()
            async with fan_out() as tasks:
                tasks.start_soon(self._keep_looking)
                yield
        finally:
            unfollow()
            Roster.of(gateway).withdraw(self)
            await self._directory.aclose()

    async def _keep_looking(self) -> None:
        while True:
            with anyio.move_on_after(self._interval):
                await self._stale.wait()
            try:
                await self._refresh()
            except Exception:  # Whatever a node or the tracker said, the known routes must stay.
                logger.exception("The mesh's routes could not be refreshed.")

    async def _refresh(self) -> None:
        self._stale.clear()
        working = [backend for backend in self._gateway.pool if isinstance(backend, RouteBackend) and backend.in_flight]
        await self._directory.refresh({node.endpoint for backend in working for node in backend.route.nodes})
        self._publish()

    def _obey(self, key: str, value: bytes | None) -> None:
        self._trust.note(key, value)
        self._publish()
        self._stale.set()

    def _publish(self) -> None:
        backends = [
            RouteBackend.of(route, self._networks, self._key, self._slots, self._tags)
            for model in self._models
            for route in self._directory.routes(model)
            if not self._objection(route)
        ]
        Roster.of(self._gateway).want(self, backends)

    def _objection(self, route: Route) -> str:
        """Why a route is not used, or nothing."""
        for node in route.nodes:
            if fault := self._directory.fault(node):
                return f"node {node.name!r}: {fault}"
        return "it is quarantined" if self._trust.quarantined(route.name) else ""

    # Serving calls.

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        return self._explaining(call, call_next) if call.model in self._models else call_next(call)

    @contextlib.asynccontextmanager
    async def _explaining(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        """After the fact, so that other backends and fallbacks have had their turn."""
        try:
            async with call_next(call) as reply:
                yield reply
        except GatewayError as error:
            if error.code in ("model_not_found", "no_backend") and (why := self._why_none(call.model)):
                message = f"The mesh has no route for {call.requested_model!r}. {why}."
                raise NoBackendError(message, retry_after=self._interval) from None
            raise

    def _why_none(self, model: str) -> str:
        objections = [self._objection(route) for route in self._directory.routes(model)]
        if not all(objections):
            return ""
        listing = self._directory.listings[model]
        causes = [f"One is unusable: {objections[0]}"] if objections else []
        if listing.problem:
            causes.append(f"Asking the tracker failed: {listing.problem}")
        elif not (causes or listing.coverage):
            causes.append("The tracker lists no node for it")
        return ". ".join(causes) or f"Its nodes make no whole model, and have {listing.coverage:g}% of its layers"

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        """A call that names no model, as /tokenize may, is not meant for the mesh. A reload's new ban holds at once."""
        return [
            backend
            for backend in backends
            if not isinstance(backend, RouteBackend)
            or (call.model and not any(map(self._directory.banned, backend.route.nodes)))
        ]

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        if isinstance(backend, RouteBackend) and backend.route.model in self._models:
            return self._attempt(call, backend, call_next)
        return call_next(call)

    @contextlib.asynccontextmanager
    async def _attempt(self, call: Call, backend: RouteBackend, call_next: CallNext) -> AsyncIterator[Reply]:
        try:
            async with call_next(call) as reply:
                if self._sampler and self._sampler.wants(call):
                    reply = await self._sampler.watch(call, backend, reply)
                yield reply
        except BackendError as error:
            if error.failure in _A_NODE_MAY_BE_GONE:
                # We look for ourselves, since a first node could blame a rival. The retry waits for what we find.
                await self._directory.probe(backend.route.nodes)
                if self._objection(backend.route):
                    self._publish()
                    self._stale.set()
            raise

    @hookimpl
    def observe(self, record: Record, call: Call) -> Awaitable[None] | None:
        if self._losses and "vote" in record.notes and deterministic(call):
            pool = call.gateway.pool
            if losers := list(self._losses.count(record, lambda name: isinstance(pool.get(name), RouteBackend))):
                return self._quarantine(losers)
        return None

    async def _quarantine(self, backends: list[str]) -> None:
        for name in backends:
            logger.warning("Backend %r is quarantined: it keeps losing deterministic votes.", name)
            await self._gateway.stores.memos.put(memo_key("quarantine", name), b"1")

    # Telling of it.

    @hookimpl
    def models(self, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
        listed = {entry.get("model", entry["id"]) for entry in models}
        entries = [*models, *({"id": name, "model": name} for name in self._models if name not in listed)]
        return [
            entry | {"shard_coverage_percentage": self._directory.coverage(model)}
            if (model := entry.get("model", entry["id"])) in self._models
            else entry
            for entry in entries
        ]

    @hookimpl
    def status(self) -> dict[str, Any]:
        models = {
            model: {
                "coverage": self._directory.coverage(model),
                "problem": listing.problem,
                "routes": {route.name: self._objection(route) or "in use" for route in self._directory.routes(model)},
            }
            for model, listing in self._directory.listings.items()
        }
        return {
            "models": models,
            "banned_nodes": self._trust.listed("nodes"),
            "banned_wallets": self._trust.listed("wallets"),
            "quarantined": self._trust.listed("quarantine"),
        }

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return admin_endpoints(self._trust, self.status)

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        warnings = []
        if self._key is None:
            warnings.append("there is no `key`, and `llmgate mesh node` and `llmgate mesh tracker` need one.")
        if any(block.prefixlen == 0 for block in self._networks.blocks):
            warnings.append("`networks` allows every address, so a node can point the gateway at any server.")
        if self._losses and not any(plugin.stage is Stage.VOTE for plugin in gateway.plugins):
            warnings.append("`quarantine_after` does nothing without the `vote` plugin.")
        return warnings
