"""Which routes there are for each model, and which of their nodes answer."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import anyio

from llmgate_mesh.client import Client, PeerError, PeerTimeoutError
from llmgate_mesh.gateway.bans import Bans
from llmgate_mesh.gateway.tracker_client import TrackerClient
from llmgate_mesh.topology import Node, Route

logger = logging.getLogger("llmgate")

_MAX_REROUTES = 8


@dataclass
class Listing:
    """The tracker's last good answer about a model, and the error if a later query failed."""

    routes: list[Route] = field(default_factory=list)
    coverage: float = 0.0
    problem: str = ""


class Discovery:
    def __init__(
        self, models: Iterable[str], fixed: Sequence[Route], tracker: TrackerClient | None, client: Client, bans: Bans
    ) -> None:
        self.listings = {model: Listing() for model in models}
        self._fixed = fixed
        self._tracker = tracker
        self._client = client
        self._bans = bans
        self._tracked_nodes = {node.endpoint: node for route in fixed for node in route.nodes}
        """Each fixed route's nodes as the tracker last had them, which may be with another id and a wallet."""
        self._problems: dict[str, str] = {}
        """By endpoint: what the last probe found wrong, or nothing."""
        self._probed: set[str] = set()
        """In this refresh."""
        self._busy: Collection[str] = ()
        self._silent: set[str] = set()
        """The busy endpoints whose last probe timed out."""

    def routes(self, model: str) -> list[Route]:
        """One for each set of servers. What the operator wrote comes first."""
        found: dict[tuple[str, ...], Route] = {}
        for route in (*self._fixed, *self.listings[model].routes):
            if route.model == model:
                found.setdefault(tuple(node.endpoint for node in route.nodes), route)
        return list(found.values())

    def coverage(self, model: str) -> float:
        return 100.0 if any(route.model == model for route in self._fixed) else self.listings[model].coverage

    def banned(self, node: Node) -> bool:
        return self._bans.banned(node) or self._bans.banned(self._tracked_nodes.get(node.endpoint, node))

    def problem(self, node: Node) -> str:
        """Why a node cannot be used, or nothing."""
        if self.banned(node):
            return "it is banned"
        return self._problems.get(node.endpoint, "it has not been reached yet")

    def is_silent(self, node: Node) -> bool:
        return node.endpoint in self._silent

    async def refresh(self, busy: Collection[str]) -> None:
        """`busy` has the endpoints with work. A busy node may be slow, so a timeout only marks it as silent."""
        self._probed, self._busy = set(), busy
        if self._tracker is not None:
            await self._query_tracker(self._tracker)
        nodes = [node for model in self.listings for route in self.routes(model) for node in route.nodes]
        await self._probe_once(nodes)
        listed = self._probed | {node.endpoint for node in nodes}
        self._problems = {endpoint: problem for endpoint, problem in self._problems.items() if endpoint in listed}
        self._silent &= listed

    async def probe(self, nodes: Iterable[Node], busy: Collection[str] = ()) -> None:
        async with anyio.create_task_group() as tasks:
            for node in {node.endpoint: node for node in nodes if not self.banned(node)}.values():
                tasks.start_soon(self._probe, node, node.endpoint in busy)

    def resume(self, kept: dict[tuple[str, str], Listing]) -> None:
        """The last good lists outlive a reload, which may come while the tracker is down."""
        if self._tracker is not None:
            url = self._tracker.url
            self.listings = {model: kept.setdefault((url, model), new) for model, new in self.listings.items()}

    async def aclose(self) -> None:
        await self._client.aclose()
        if self._tracker is not None:
            await self._tracker.aclose()

    async def _query_tracker(self, tracker: TrackerClient) -> None:
        try:
            coverage = await tracker.coverage()
        except PeerError as error:
            for model in self.listings:
                self._set_problem(model, str(error))
            return
        for model, listing in self.listings.items():
            listing.coverage = coverage.get(model, 0.0)
            try:
                routes = await self._usable_routes(tracker, model) + await tracker.head_workers(model)
            except PeerError as error:
                self._set_problem(model, str(error))
            else:
                # Before they are listed, or a call in between would find the old routes gone and the new ones untried.
                await self._probe_routes(routes)
                listing.routes = routes
                self._set_problem(model, "")

    async def _usable_routes(self, tracker: TrackerClient, model: str) -> list[Route]:
        """The tracker knows nothing of our bans, and notices dead nodes late, so it is asked to avoid them."""
        avoid: set[str] = set()
        routes, kept = await tracker.routes(model, avoid), list[Route]()
        for _ in range(_MAX_REROUTES):
            nodes = await self._probe_routes(routes)
            if not (unusable := {node.name for node in nodes if self.problem(node)} - avoid):
                quarantined = [route for route in routes if self._bans.quarantined(route.name)]
                if not (unusable := {name for route in quarantined for name in route.members} - avoid):
                    break
                kept += routes  # Its nodes may be sound, so other routes through them stay.
            avoid |= unusable
            routes = await tracker.routes(model, avoid) or routes
        return kept + routes

    async def _probe_routes(self, tracked: list[Route]) -> list[Node]:
        nodes = [node for route in tracked for node in route.nodes]
        self._tracked_nodes |= {node.endpoint: node for node in nodes if node.endpoint in self._tracked_nodes}
        await self._probe_once(nodes)
        return nodes

    async def _probe_once(self, nodes: Iterable[Node]) -> None:
        fresh = [node for node in nodes if node.endpoint not in self._probed and not self.banned(node)]
        self._probed.update(node.endpoint for node in fresh)
        await self.probe(fresh, self._busy)

    async def _probe(self, node: Node, busy: bool) -> None:
        problem = ""
        try:
            await self._client.request("GET", f"{node.endpoint}/v1/models")
        except PeerError as error:
            if busy and isinstance(error, PeerTimeoutError):
                return self._silent.add(node.endpoint)
            if error.status not in (404, 405, 429, 501):  # It need not have this route to be alive.
                problem = str(error)
        if problem and problem != self._problems.get(node.endpoint):
            logger.warning("No route through node %r (%s) is used: %s.", node.name, node.endpoint, problem)
        self._problems[node.endpoint] = problem
        self._silent.discard(node.endpoint)

    def _set_problem(self, model: str, problem: str) -> None:
        if problem and problem != self.listings[model].problem:
            logger.warning("Asking the tracker for %r failed, so the last good list stays: %s.", model, problem)
        self.listings[model].problem = problem
