"""The `mesh` plugin: makes a backend of each route whose nodes all answer and are not banned."""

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
    State,
    checked,
    fan_out,
    hookimpl,
)
from llmgate_mesh.client import MIB, Client, secret
from llmgate_mesh.gateway.admin import admin_endpoints
from llmgate_mesh.gateway.audit import AuditLog
from llmgate_mesh.gateway.backend import RouteBackend
from llmgate_mesh.gateway.ban_store import BanStore
from llmgate_mesh.gateway.bans import PREFIX, Bans, VoteLosses, deterministic, memo_key
from llmgate_mesh.gateway.discovery import Discovery
from llmgate_mesh.gateway.tracker_client import TrackerClient
from llmgate_mesh.network import ANYWHERE, Networks
from llmgate_mesh.topology import MAX_ROUTES, Route

logger = logging.getLogger("llmgate")

_NODE_FAILURES = (Failure.UNREACHABLE, Failure.DIED, Failure.SERVER, Failure.TIMEOUT)
_BAN_SYNC_SECONDS = 1
_SILENT = "one of its nodes has calls, and does not answer probes"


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
        redundancy: Annotated[int, Meta(gt=0, le=MAX_ROUTES)] = 3,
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
        store: Path | None = None,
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
        self._bans = Bans(banned_nodes, banned_wallets)
        self._folder = store
        self._losses = VoteLosses(quarantine_after) if quarantine_after else None
        self._audit_log = AuditLog(audit_file, audit_rate, audit_bytes) if audit_file else None
        source = None if tracker is None else TrackerClient(tracker, redundancy, Client(ANYWHERE, self._key, timeout))
        prober = Client(self._networks, self._key, timeout)
        self._discovery = Discovery(models, routes, source, prober, self._bans)

    # Finding routes.

    @hookimpl
    @contextlib.asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        if self._audit_log:
            self._audit_log.open()
        self._gateway, self._stale = gateway, asyncio.Event()
        self._discovery.resume(gateway.stores.kept.setdefault("mesh.listings", {}))
        unfollow = gateway.stores.follow(PREFIX, self._on_ban_changed)
        self._ban_store = BanStore(gateway, self._bans, gateway.directory / (self._folder or "llmgate-mesh"))
        try:
            await self._ban_store.sync()
            await self._refresh()
            async with fan_out() as tasks:
                tasks.start_soon(self._refresh_loop)
                tasks.start_soon(self._sync_bans_loop)
                yield
        finally:
            unfollow()
            await self._discovery.aclose()

    async def _refresh_loop(self) -> None:
        while True:
            with anyio.move_on_after(self._interval):
                await self._stale.wait()
            try:
                await self._refresh()
            except Exception:  # Whatever a node or the tracker said, the known routes must stay.
                logger.exception("The mesh's routes could not be refreshed.")

    async def _sync_bans_loop(self) -> None:
        """Apart from the refreshes, which a slow node can hold up."""
        told = ""
        while True:
            await asyncio.sleep(min(self._interval, _BAN_SYNC_SECONDS))
            try:
                await self._ban_store.sync()
                told = ""
            except (ConfigError, GatewayError) as error:
                if told != str(error):
                    logger.error("The mesh's bans stay as they are: %s", told := str(error))

    async def _set_ban(self, key: str, banned: bool) -> None:
        await self._ban_store.change(key, banned=banned)

    async def _refresh(self) -> None:
        self._stale.clear()
        working = [backend for backend in self._gateway.pool if isinstance(backend, RouteBackend) and backend.in_flight]
        await self._discovery.refresh({node.endpoint for backend in working for node in backend.route.nodes})
        self._update_pool()

    def _on_ban_changed(self, key: str, value: bytes | None) -> None:
        self._bans.update(key, value)
        self._update_pool()
        self._stale.set()

    def _update_pool(self) -> None:
        backends = [
            RouteBackend.of(route, self._networks, self._key, self._slots, self._tags)
            for model in self._models
            for route in self._discovery.routes(model)
            if not self._why_unusable(route)
        ]
        pool = self._gateway.pool
        pool.sync(self, backends, strict=False)
        for backend in pool.owned(self):
            silent = isinstance(backend, RouteBackend) and any(map(self._discovery.is_silent, backend.route.nodes))
            if silent and backend.state is State.READY:
                pool.set_state(backend, State.BACKED_OFF, _SILENT)
            elif not silent and (backend.state, backend.note) == (State.BACKED_OFF, _SILENT):
                pool.set_state(backend, State.READY)

    def _why_unusable(self, route: Route) -> str:
        """Empty if the route can be used."""
        for node in route.nodes:
            if problem := self._discovery.problem(node):
                return f"node {node.name!r}: {problem}"
        return "it is quarantined" if self._bans.quarantined(route.name) else ""

    # Serving calls.

    @hookimpl
    @contextlib.asynccontextmanager
    async def handle(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        """Explains only after the call has failed, so that other backends and fallbacks are tried first."""
        try:
            async with call_next(call) as reply:
                yield reply
        except GatewayError as error:
            unserved = call.model in self._models and error.code in ("model_not_found", "no_backend")
            if unserved and (why := self._why_no_route(call.model)):
                message = f"The mesh has no route for {call.requested_model!r}. {why}."
                raise NoBackendError(message, retry_after=self._interval) from None
            raise

    def _why_no_route(self, model: str) -> str:
        problems = [self._why_unusable(route) for route in self._discovery.routes(model)]
        if not all(problems):
            return ""
        listing = self._discovery.listings[model]
        causes = [f"One is unusable: {problems[0]}"] if problems else []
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
            or (call.model and not any(map(self._discovery.banned, backend.route.nodes)))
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
                if self._audit_log and self._audit_log.should_sample(call):
                    reply = await self._audit_log.sample(call, backend, reply)
                yield reply
        except BackendError as error:
            if error.failure in _NODE_FAILURES:
                # Probe them all, since the first node could falsely blame another. The retry waits for the result.
                await self._discovery.probe(backend.route.nodes)
                if self._why_unusable(backend.route):
                    self._update_pool()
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
            await self._set_ban(memo_key("quarantine", name), True)

    # Reporting.

    @hookimpl
    def models(self, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
        listed = {entry.get("model", entry["id"]) for entry in models}
        entries = [*models, *({"id": name, "model": name} for name in self._models if name not in listed)]
        return [
            entry | {"shard_coverage_percentage": self._discovery.coverage(model)}
            if (model := entry.get("model", entry["id"])) in self._models
            else entry
            for entry in entries
        ]

    @hookimpl
    def status(self) -> dict[str, Any]:
        models = {
            model: {
                "coverage": self._discovery.coverage(model),
                "problem": listing.problem,
                "routes": {r.name: self._why_unusable(r) or "in use" for r in self._discovery.routes(model)},
            }
            for model, listing in self._discovery.listings.items()
        }
        return {
            "models": models,
            "banned_nodes": self._bans.listed("nodes"),
            "banned_wallets": self._bans.listed("wallets"),
            "quarantined": self._bans.listed("quarantine"),
        }

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return admin_endpoints(self._bans, self._set_ban, self.status)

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
