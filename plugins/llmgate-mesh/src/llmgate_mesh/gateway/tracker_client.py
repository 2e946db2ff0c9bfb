"""Asks a tracker, and trusts nothing in its answers that it has not checked."""

from collections.abc import Collection
from typing import Annotated
from urllib.parse import quote, urlencode

from msgspec import Meta, Struct

from llmgate import ConfigError
from llmgate_mesh.client import Client, PeerError, PeerResponse
from llmgate_mesh.topology import Layer, Node, Route, origin

_MAX_HEAD_WORKERS = 1024


class _Model(Struct):
    id: str
    shard_coverage_percentage: Annotated[float, Meta(ge=0, le=100)]


class _Models(Struct):
    data: list[_Model]


class _HeadWorker(Node):
    """One that does not state its layers is credited for one."""

    shard_start: Layer = 0
    shard_end: Layer = 0


class _HeadWorkers(Struct):
    head_workers: Annotated[list[_HeadWorker], Meta(max_length=_MAX_HEAD_WORKERS)]


class _Route(Struct):
    route: list[str]
    nodes: list[Node]

    def __post_init__(self) -> None:
        if not self.nodes or list(map(origin, self.route)) != [node.endpoint for node in self.nodes]:
            raise ValueError("`route` and `nodes` must name the same endpoints, and at least one")


class _Routes(Struct):
    routes: list[_Route]


class TrackerClient:
    """Each method raises `PeerError`. A 404 for a model's nodes is no failure: it says that there are none."""

    def __init__(self, url: str, redundancy: int, client: Client) -> None:
        try:
            self.url = origin(url)
        except ValueError as error:
            raise ConfigError(f"tracker: {error}.") from None
        self._redundancy = redundancy
        self._client = client

    async def coverage(self) -> dict[str, float]:
        answer = await self._client.request("GET", f"{self.url}/v1/models")
        return {model.id: model.shard_coverage_percentage for model in answer.read(_Models).data}

    async def head_workers(self, model: str) -> list[Route]:
        answer = await self._get_if_found(f"/v1/head-workers/{quote(model)}")
        return [_route(model, [worker]) for worker in answer.read(_HeadWorkers).head_workers] if answer else []

    async def routes(self, model: str, avoid: Collection[str]) -> list[Route]:
        query = urlencode({"model": model, "redundancy": self._redundancy, "avoid": sorted(avoid)}, doseq=True)
        if (answer := await self._get_if_found(f"/v1/routes?{query}")) is None:
            return []
        routes = answer.read(_Routes).routes
        if len(routes) != self._redundancy:
            raise PeerError(f"its answer is malformed: it has {len(routes)} routes, not {self._redundancy}")
        return [_route(model, route.nodes) for route in routes]

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _get_if_found(self, path: str) -> PeerResponse | None:
        try:
            return await self._client.request("GET", self.url + path)
        except PeerError as error:
            if error.status != 404:
                raise
            return None


def _route(model: str, nodes: list[Node]) -> Route:
    try:
        return Route(model, nodes)
    except ValueError as error:
        raise PeerError(f"its answer is malformed: {error}") from None
